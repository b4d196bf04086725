"""A saved policy as a file that runs without rollcast."""

"""The built-in tasks' data sets: `collect`."""

"""Saved runs, and the NumPy-facing objects that loading returns."""

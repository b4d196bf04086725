"""Regressors, and the wrapper that makes one a dynamics model."""

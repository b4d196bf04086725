"""Propagations that keep one Gaussian over the state."""

"""Propagations that keep Gaussians over the state."""

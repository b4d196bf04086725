"""The two papers' experiments, as sweeps."""

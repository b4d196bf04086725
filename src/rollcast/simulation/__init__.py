"""The closed loop, its scenarios, and the Gaussian propagations."""

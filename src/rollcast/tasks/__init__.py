"""What is wanted of a system: reward, limits, action bounds and starts."""

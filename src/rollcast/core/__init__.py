"""The protocols that every layer shares, and the one rollout scan."""

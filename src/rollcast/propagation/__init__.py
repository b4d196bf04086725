"""Ways to push a start distribution through a model."""

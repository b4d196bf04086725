"""Models from logs: `fit`, `evaluate` and `predict`."""

"""The loops that users call, with progress and checkpoints."""

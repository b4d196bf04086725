"""Learning from trials: `learn` and `Learner`."""

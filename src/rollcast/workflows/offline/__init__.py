"""Work in a saved model: `train`, and the model as an environment."""

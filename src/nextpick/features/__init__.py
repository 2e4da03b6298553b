"""Model inputs, computed by the same code for training, evaluation and serving."""

"""Input files and training data, as Polars frames and NumPy arrays."""

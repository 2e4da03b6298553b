"""`nextpick tune`: hyperparameter search on validation data."""

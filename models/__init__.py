"""The torch models. A new built-in model is one file here and one line in `nextpick.config.model_specs`."""

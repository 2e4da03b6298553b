"""Settings, feeds, rules and the model registry."""

"""Other libraries' implementations of our models. Each script runs in its own virtual environment."""

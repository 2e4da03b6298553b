"""History models that learn from user-item interactions only."""

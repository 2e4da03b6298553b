"""History models that also learn from item or user metadata."""

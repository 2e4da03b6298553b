"""Helpers with no knowledge of recommendations."""

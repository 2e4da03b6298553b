"""Immutable releases, and the log of which of them are in service."""

"""Trains releases, evaluates them against the live release, and rolls them out."""

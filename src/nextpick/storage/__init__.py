"""The object store, and the logs and event history in it."""

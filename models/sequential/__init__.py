"""Sequence models, which encode a session one event at a time, and the network and trainer that they share."""

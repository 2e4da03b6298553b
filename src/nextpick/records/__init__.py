"""The record formats: events, recommendations and metadata, with their validation and codecs."""

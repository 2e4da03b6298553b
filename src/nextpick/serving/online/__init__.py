"""Learning from the stream: live counts, and a ranker that combines them with a release."""

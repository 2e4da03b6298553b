"""The Faust app: consumer group, partition assignment, commits and table recovery."""

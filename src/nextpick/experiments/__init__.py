"""Online comparison of releases: assignment to variants, live accuracy, and the sequential test."""

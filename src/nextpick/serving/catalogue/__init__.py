"""Item metadata as the items topic and a release describe it, and cold start for items that a release lacks."""

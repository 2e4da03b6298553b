"""`nextpick evaluate`: trains feeds as `train` would, and compares them on held-out events."""

"""The `nextpick` commands. Each imports its dependencies when it runs, so that the others need not be installed."""

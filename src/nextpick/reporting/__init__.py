"""What recommendations earned: attribution by placement, and the results of experiments."""

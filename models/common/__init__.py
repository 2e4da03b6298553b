"""Building blocks that several history models share."""

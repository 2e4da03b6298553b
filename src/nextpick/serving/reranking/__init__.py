"""Business rules: exclusions, filters, pins, boosts, caps, exploration of new items, and popularity backfill."""

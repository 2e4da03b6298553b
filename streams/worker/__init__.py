"""The worker: processes event batches, checkpoints their state, and runs the background tasks."""

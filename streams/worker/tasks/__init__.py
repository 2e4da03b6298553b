"""The tasks that run beside the stream on the event loop, one in each module."""

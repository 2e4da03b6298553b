"""A streaming recommender: it consumes events from Kafka and produces recommendations within milliseconds."""

import os

# ONNX Runtime reads this variable on import; without it, it stores a device id and queues telemetry for upload.
# Setting it here precedes every import of ONNX Runtime by this package, and child processes inherit it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

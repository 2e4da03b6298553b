"""From sessions to recommendations, through ONNX Runtime. It depends on neither Kafka nor torch."""

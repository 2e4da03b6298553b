"""From recommendation queries to query embeddings, through the ONNX graphs of a release."""

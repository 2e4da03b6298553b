"""Serving from device memory. It runs on any ONNX Runtime provider, so tests need no GPU."""

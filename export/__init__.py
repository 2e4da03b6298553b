"""Exports torch models to ONNX, verifies the graphs against torch, and tunes the search index."""

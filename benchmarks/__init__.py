"""Benchmarks, each run as `python -m benchmarks.NAME`. They write to results/, and `benchmarks.report` renders it."""

import nextpick  # noqa: F401  # Disables ONNX Runtime's telemetry before a baseline imports it.

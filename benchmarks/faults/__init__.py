"""Fault injection on real Kafka, run as `python -m benchmarks.faults`."""

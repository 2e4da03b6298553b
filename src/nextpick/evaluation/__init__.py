"""Offline evaluation through the serving pipeline, shared by the gate and `evaluate`."""

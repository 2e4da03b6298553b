"""The format of `weights.npz`, from which a warm start continues."""

import io

import numpy as np


def decode_weights(content: bytes) -> dict[str, np.ndarray]:
    return dict(np.load(io.BytesIO(content), allow_pickle=False))


def encode_weights(weights: dict[str, np.ndarray]) -> bytes:
    np.savez(archive := io.BytesIO(), allow_pickle=False, **weights)
    return archive.getvalue()

"""Items' `vector` fields in a fixed-size form: 132 bytes each, whatever their dimension."""

from collections.abc import Collection, Sequence
from functools import lru_cache
from hashlib import shake_128

import numpy as np
from numpy.typing import NDArray

from nextpick.records.metadata import Metadata
from nextpick.utils.arrays import Floats, Ints

CODE_DIM = 128
MAX_CODE = 127
# `dim` is the length of the original vector, or 0 if there is none. `codes` is its direction. Releases store this.
ENCODED_VECTOR = np.dtype([("dim", "<i4"), ("codes", "i1", CODE_DIM)])
EncodedVectors = NDArray[np.void]


def encode_vector(vector: Sequence[float]) -> EncodedVectors:
    """Return `vector` as a scalar array of ENCODED_VECTOR. `dim` is 0 for an empty or a zero vector."""
    encoded, values = np.zeros((), ENCODED_VECTOR), np.array(vector, np.float64)
    if len(values) > CODE_DIM and values.any():
        # A count sketch preserves cosine similarity approximately, and needs no training data.
        buckets, signs = _build_sketch(len(values))
        values = np.bincount(buckets, signs * (values / np.abs(values).max()), CODE_DIM)
    if scale := np.abs(values).max(initial=0):
        encoded["dim"], encoded["codes"][: len(values)] = len(vector), np.rint(values / scale * MAX_CODE)
    return encoded


def encode_item_vectors(items: Collection[Metadata]) -> EncodedVectors | None:
    """Return one ENCODED_VECTOR for each of `items`, or None if none of them has a vector."""
    encoded = np.zeros(len(items), ENCODED_VECTOR)
    for index, item in enumerate(items):
        if vector := item.get("vector"):
            encoded[index] = encode_vector(vector)
    return encoded if encoded["dim"].any() else None


def decode_unit_vectors(encoded: EncodedVectors) -> Floats:
    """Return `encoded` as [len(encoded), CODE_DIM] rows of unit length. Every `dim` must be positive."""
    vectors: Floats = encoded["codes"].astype(np.float32)
    vectors /= np.sqrt(np.einsum("ij,ij->i", vectors, vectors))[:, None]
    return vectors


@lru_cache(4)
def _build_sketch(dim: int) -> tuple[Ints, Ints]:
    """Return the bucket and the sign of each of `dim` components. Stored releases depend on them.

    They come from a hash, because NumPy's random streams may change between its versions.
    """
    hashes = np.frombuffer(shake_128(b"item vector").digest(4 * dim), "<u4").astype(np.int64)
    return hashes.argsort(kind="stable").argsort() % CODE_DIM, hashes % 2 * 2 - 1

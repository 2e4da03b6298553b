"""Unit-length item embeddings are stored in 16 bits, because search is bound by memory. Others stay fp32."""

from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from nextpick.utils.arrays import Floats

ItemEmbeddings = NDArray[np.int16] | Floats

FIXED_POINT_SCALE = np.float32(2**-14)
INT16_MAX = np.iinfo(np.int16).max


def to_fixed_point(embeddings: Floats) -> ItemEmbeddings:
    """Quantize `embeddings`, overwriting them to avoid a copy of a large table."""
    embeddings /= FIXED_POINT_SCALE
    return embeddings.round(out=embeddings).clip(-INT16_MAX, INT16_MAX, out=embeddings).astype(np.int16)


def is_fixed_point(embeddings: ItemEmbeddings) -> TypeGuard[NDArray[np.int16]]:
    return embeddings.dtype == np.int16


def to_float32(embeddings: ItemEmbeddings) -> Floats:
    if is_fixed_point(embeddings):
        return np.multiply(embeddings, FIXED_POINT_SCALE, dtype=np.float32)
    return np.asarray(embeddings, np.float32)

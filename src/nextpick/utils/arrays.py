"""NumPy array types and shape helpers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Int32s = NDArray[np.int32]
Mask = NDArray[np.bool_]

CACHE_LINE_BYTES = 64


def pad_rows(rows: Sequence[Sequence[float] | np.ndarray], dtype: type) -> np.ndarray:
    """Stack `rows` of any lengths as [len(rows), max(1, longest)], padded at the end with 0."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    values: Sequence[float] | np.ndarray = np.concatenate(rows) if lengths.any() else []
    return unflatten_rows(values, lengths, dtype, min_width=1)


def unflatten_rows(values: Sequence[float] | np.ndarray, lengths: Ints, dtype: type, min_width: int = 0) -> np.ndarray:
    """Split the flat `values` into rows of these `lengths`, padded at the end with 0."""
    padded: np.ndarray = np.zeros((len(lengths), lengths.max(initial=min_width)), dtype)
    padded[np.arange(padded.shape[1]) < lengths[:, None]] = values
    return padded


def split_into_chunks(row_count: int, max_size: int) -> list[slice]:
    """Return slices of equal size, because a small last chunk would cost nearly as much as a full one."""
    chunk_count = max(1, -(-row_count // max_size))
    return [slice(row_count * n // chunk_count, row_count * (n + 1) // chunk_count) for n in range(chunk_count)]


def copy_aligned[Array: np.ndarray](table: Array) -> Array:
    """Return a read-only copy that starts at a cache line. NumPy also asks for huge pages, which speed up reads."""
    buffer = np.empty(table.nbytes + CACHE_LINE_BYTES, np.uint8)
    aligned: Any = np.ndarray(table.shape, table.dtype, buffer, -buffer.ctypes.data % CACHE_LINE_BYTES)
    aligned[:] = table
    aligned.flags.writeable = False
    return aligned


def ensure_capacity(table: np.ndarray, row_count: int, width: int) -> None:
    """Grow `table` in place to at least `row_count` rows. The system remaps a large table instead of copying it."""
    if row_count > len(table):
        table.resize((row_count + row_count // 64, width), refcheck=False)

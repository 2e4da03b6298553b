"""Moves data from memory to temporary files.

The files have no name, so no other user can open them, and they are freed even if the process is killed.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from nextpick.errors import NextpickError


@contextmanager
def translate_spill_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NextpickError(
            f"Cannot write temporary data to {tempfile.gettempdir()}: {error.strerror}. "
            "Free space there, or set TMPDIR to another directory."
        ) from None


def spill_array[Array: np.ndarray](values: Array) -> Array:
    """Return a writable copy of the non-empty `values` whose pages take memory only once they are accessed."""
    with translate_spill_errors(), tempfile.TemporaryFile() as file:
        file.write(np.ascontiguousarray(values).data)
        file.flush()
        return np.asarray(np.memmap(file, values.dtype, mode="c", shape=values.shape))  # type: ignore[return-value]

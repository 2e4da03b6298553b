"""Reads the transition boosts of each query's session from a release."""

import numpy as np
from numba import int16, int32
from numpy.typing import NDArray

from nextpick.features.transitions import BOOST_COLUMN_COUNT, MAX_SUCCESSOR_COUNT, RECENCY_WEIGHTS, SUCCESSOR_COUNTS
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.retrieval.fixed_point import FIXED_POINT_SCALE
from nextpick.serving.retrieval.kernels import prefetch_bytes
from nextpick.storage.object_store import CorruptDataError
from nextpick.utils.arrays import Floats, Int32s
from nextpick.utils.jit import compile_eagerly, readonly_array


class TransitionBoosts:
    """A component that has no transition table in `files` boosts nothing."""

    def __init__(self, files: ArtifactBundle, item_count: int) -> None:
        self._has_table = artifacts.SUCCESSORS in files
        if not self._has_table:
            return
        successors, boosts = files.read_array(artifacts.SUCCESSORS), files.read_array(artifacts.SUCCESSOR_BOOSTS)
        shape = item_count, MAX_SUCCESSOR_COUNT
        has_shapes = successors.shape == shape and boosts.shape == (*shape, BOOST_COLUMN_COUNT)
        if not (has_shapes and 0 <= successors.min() <= successors.max() < item_count):
            raise CorruptDataError(
                f"{artifacts.SUCCESSORS} and {artifacts.SUCCESSOR_BOOSTS} have the shapes {successors.shape} and "
                f"{boosts.shape}; expected {shape} and {(*shape, BOOST_COLUMN_COUNT)}, with indices below {item_count}."
            )
        self._successors, self._boosts = successors, boosts

    def gather_boosts(self, session_items: Int32s) -> tuple[Int32s, Floats]:
        """Return the boosted items [batch, any], padded with 0, and their boosts. An item may occur several times."""
        if self._has_table:
            return _gather_boosts(self._successors, self._boosts, session_items)
        return np.zeros((len(session_items), 0), np.int32), np.zeros((len(session_items), 0), np.float32)


@compile_eagerly((readonly_array(int32), readonly_array(int16, 3), readonly_array(int32)))
def _gather_boosts(successors: Int32s, table: NDArray[np.int16], session_items: Int32s) -> tuple[Int32s, Floats]:
    items = np.zeros((len(session_items), SUCCESSOR_COUNTS.sum()), np.int32)
    boosts = np.zeros(items.shape, np.float32)
    for row in range(len(session_items)):
        if (
            row + 4 < len(session_items) and session_items.shape[1]
        ):  # the rows of a session's earlier items were read at its earlier events
            source = session_items[row + 4, 0]
            prefetch_bytes(np.int64(successors.ctypes.data) + source * successors.strides[0], successors.strides[0])
            prefetch_bytes(np.int64(table.ctypes.data) + source * table.strides[0], table.strides[0])
        start = 0
        for recency in range(min(len(SUCCESSOR_COUNTS), session_items.shape[1])):
            source, column = session_items[row, recency], min(recency, BOOST_COLUMN_COUNT - 1)
            if source == 0:
                break
            weight, source_row = RECENCY_WEIGHTS[recency] * FIXED_POINT_SCALE, np.uint32(source)
            for rank in range(SUCCESSOR_COUNTS[recency]):
                items[row, np.uint64(start + rank)] = successors[source_row, rank]
                boosts[row, np.uint64(start + rank)] = np.float32(table[source_row, rank, np.uint64(column)]) * weight
            start += SUCCESSOR_COUNTS[recency]
    return items, boosts

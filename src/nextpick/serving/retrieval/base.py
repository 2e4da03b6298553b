"""The `Retriever` interface, and the batches that it takes and returns."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from numba import float32, int64

from nextpick.serving.runtime import DeviceRows
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly, readonly_array


@dataclass(slots=True)
class SearchBatch:
    """The queries for one retriever. Every array is contiguous, and index 0 pads a row of items."""

    embeddings: Floats  # [batch, width]. Columns beyond the item embeddings' width are repeat biases, by recency.
    session_items: Int32s  # [batch, any], newest first
    excluded_items: Int32s  # [batch, any]
    device_embeddings: DeviceRows | None = None  # a copy of `embeddings`, if the encoder left one on its device

    def __post_init__(self) -> None:
        self.embeddings = np.ascontiguousarray(self.embeddings)
        self.session_items = np.ascontiguousarray(self.session_items)
        self.excluded_items = np.ascontiguousarray(self.excluded_items)

    @classmethod
    def from_embeddings(cls, embeddings: Floats, session_items: Int32s | None = None) -> Self:
        """Build a batch that excludes nothing."""
        no_items = np.zeros((len(embeddings), 0), np.int32)
        return cls(embeddings, no_items if session_items is None else session_items, no_items)

    def __len__(self) -> int:
        return len(self.embeddings)

    def select_rows(self, rows: Ints | slice) -> SearchBatch:
        return SearchBatch(self.embeddings[rows], self.session_items[rows], self.excluded_items[rows])


class ScoredItems(NamedTuple):
    """Both arrays are [batch, count], best first. Index 0 pads a row that has fewer items."""

    item_indices: Ints
    scores: Floats


class ItemFilter:
    """The items that may be recommended, as a mask over a release's item indices."""

    def __init__(self, mask: Mask) -> None:
        self.mask = mask
        self.item_indices = np.flatnonzero(mask).astype(np.int32)
        self.eligible_fraction = len(self.item_indices) / len(mask)


class Retriever(Protocol):
    """Finds and scores the items of one component of a release."""

    def retrieve_candidates(
        self, batch: SearchBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        """Return each query's best `count + overfetch_count` items, with the search method that `count` selects."""

    def score_candidates(self, batch: SearchBatch, item_indices: Ints) -> Floats:
        """Return the exact scores of `item_indices` [batch, any]."""


def select_top_items(item_indices: Ints, scores: Floats, count: int) -> ScoredItems:
    """Return the `count` best of each row's scored candidates. Index 0 is padding, and a tie goes to the first."""
    item_indices, scores = np.ascontiguousarray(item_indices, np.int64), np.ascontiguousarray(scores, np.float32)
    # NumPy sorts integers with SIMD, several times faster than a stable argsort.
    keys = _compute_rank_keys(item_indices, scores)
    keys.sort()
    return ScoredItems(*_gather_ranked_items(keys, item_indices, scores, min(count, keys.shape[1])))


@compile_eagerly((readonly_array(int64), readonly_array(float32)))
def _compute_rank_keys(item_indices: Ints, scores: Floats) -> Ints:
    """Return keys that ascend as `scores` descend. The low 32 bits of each are its column."""
    keys = np.empty(scores.shape, np.int64)
    for row in range(len(keys)):
        for column in range(keys.shape[1]):
            score = scores[row, column]
            bits = np.float32(score if (item_indices[row, column] > 0) & (score > -np.inf) else -np.inf).view(np.int32)
            magnitude = np.int64(bits & 0x7FFFFFFF)
            keys[row, column] = (magnitude if bits < 0 else -magnitude) << 32 | column
    return keys


@compile_eagerly((int64[:, ::1], readonly_array(int64), readonly_array(float32), int64))
def _gather_ranked_items(keys: Ints, item_indices: Ints, scores: Floats, count: int) -> tuple[Ints, Floats]:
    top_items, top_scores = np.empty((len(keys), count), np.int64), np.empty((len(keys), count), np.float32)
    for row in range(len(keys)):
        for rank in range(count):
            column = np.uint32(keys[row, rank])
            top_items[row, rank] = item_indices[row, column]
            top_scores[row, rank] = scores[row, column] if item_indices[row, column] > 0 else -np.inf
    return top_items, top_scores

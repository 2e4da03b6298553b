"""Retrieval for the models that store each item's nearest neighbours. Its cost does not depend on the catalogue's size.

A query is sparse: a row of weighted items. An item's score is the weighted sum of its similarities to them, plus its
popularity times the weight in column 0, whose item is 0.
"""

from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numba import boolean, float32, from_dtype, int32, int64
from numpy.typing import NDArray

from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.retrieval import kernels
from nextpick.serving.retrieval.base import ItemFilter, ScoredItems, SearchBatch
from nextpick.serving.retrieval.kernels import append_eligible_items, prefetch_bytes
from nextpick.storage.object_store import CorruptDataError
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly, readonly_array

QUERY_TERM = np.dtype([("item", np.int32), ("weight", np.float32)])
PREFETCH_DISTANCE = 3  # query terms
MAX_BISECTION_COUNT = 40  # Only tied scores need more.

type SparseQueries = np.ndarray  # [batch, 1 + any] of QUERY_TERM, padded with zeros

_TABLE = readonly_array(int32), readonly_array(float32), readonly_array(float32, 1)
_QUERIES = readonly_array(from_dtype(QUERY_TERM))


class NeighbourTable(NamedTuple):
    neighbours: Int32s  # [items, any], padded at the end with 0
    similarities: Floats  # [items, any]
    popularity: Floats  # [items]

    @classmethod
    def read_files(cls, files: ArtifactBundle, item_count: int) -> Self:
        """Read the table of `item_count` rows. The kernels check no bounds, so its indices are validated here."""
        neighbours, similarities, popularity = map(files.read_array, _FILE_NAMES)
        has_shapes = neighbours.shape == similarities.shape and len(neighbours) == len(popularity) == item_count
        if not has_shapes or not 0 <= neighbours.min() <= neighbours.max() < item_count:
            raise CorruptDataError(
                f"{', '.join(_FILE_NAMES)} have the shapes {neighbours.shape}, {similarities.shape} and "
                f"{popularity.shape}; expected {item_count} rows each, and indices below that."
            )
        return cls(neighbours, similarities, popularity)

    def write_files(self, files: ArtifactBundle) -> None:
        for name, values in zip(_FILE_NAMES, self, strict=True):
            files.write_array(name, values)


_FILE_NAMES = artifacts.NEIGHBOURS, artifacts.SIMILARITIES, artifacts.POPULARITY


class NeighbourRetriever:
    """An exact `Retriever` whose `SearchBatch.embeddings` are `SparseQueries`."""

    def __init__(self, table: NeighbourTable) -> None:
        self.table = table
        self._all_items = np.arange(len(table.popularity)) > 0
        self._totals = np.zeros(len(table.popularity), np.float32)
        self._popular_items = (1 + np.argsort(table.popularity[1:], kind="stable")[::-1]).astype(np.int32)
        self._filtered_popular_items: WeakKeyDictionary[ItemFilter, Int32s] = WeakKeyDictionary()
        self._popularity_square = float(np.square(table.popularity, dtype=np.float64).sum())

    def retrieve_candidates(
        self, batch: SearchBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        shape, eligible = (len(batch), count + overfetch_count), item_filter.mask if item_filter else self._all_items
        popular_items = self._get_popular_items(item_filter)
        keys = _compute_top_keys(
            *self.table, batch.embeddings, self._totals, batch.excluded_items, eligible, popular_items, shape[1]
        )
        keys.sort()
        scored = ScoredItems(np.empty(shape, np.int64), np.empty(shape, np.float32))
        kernels.decode_top_keys(keys.view(np.int64), *scored)
        return scored

    def score_candidates(self, batch: SearchBatch, item_indices: Ints) -> Floats:
        return _score_items(*self.table, batch.embeddings, self._totals, item_indices.astype(np.int32, "C"))

    def compute_norms(self, queries: SparseQueries) -> Floats:
        """Return the Euclidean norm of each query's scores of all items."""
        squares = _compute_added_squares(*self.table, queries, self._totals, self._all_items)
        return np.sqrt((squares + self._popularity_square * queries["weight"][:, 0] ** 2).clip(0)).astype(np.float32)

    def _get_popular_items(self, item_filter: ItemFilter | None) -> Int32s:
        """Return the items that `item_filter` allows, most popular first."""
        if not item_filter:
            return self._popular_items
        if (items := self._filtered_popular_items.get(item_filter)) is None:
            items = self._popular_items[item_filter.mask[self._popular_items]]
            self._filtered_popular_items[item_filter] = items
        return items


@compile_eagerly((*_TABLE[:2], _QUERIES, int64, int64))
def _prefetch_neighbours(
    neighbours: Int32s, similarities: Floats, queries: SparseQueries, row: int, column: int
) -> None:
    """Start loading the table's row for the term at `column`, which continues into the rows after `row`."""
    row, column = row + column // queries.shape[1], column % queries.shape[1]
    if row < len(queries) and queries[row, column].item:
        start = queries[row, column].item * neighbours.strides[0]
        prefetch_bytes(np.int64(neighbours.ctypes.data) + start, neighbours.strides[0])
        prefetch_bytes(np.int64(similarities.ctypes.data) + start, similarities.strides[0])


@compile_eagerly((*_TABLE[:2], _QUERIES, int64, float32[::1], boolean[::1], int32[::1], int64))
def _sum_similarities(
    neighbours: Int32s,
    similarities: Floats,
    queries: SparseQueries,
    row: int,
    totals: Floats,
    eligible: Mask,
    items: Int32s,
    count: int,
) -> int:
    """Append the eligible neighbours of query `row` to `items[:count]` as `append_eligible_items` does.

    Their sums are then in `totals`, whose other entries are undefined.
    """
    for column in range(queries.shape[1]):
        _prefetch_neighbours(neighbours, similarities, queries, row, column + PREFETCH_DISTANCE)
        source, weight = np.uint32(queries[row, column].item), queries[row, column].weight
        for rank in range(neighbours.shape[1]):
            item = np.uint32(neighbours[source, rank])
            if item == 0:
                break
            is_new, total = eligible[item], totals[item]
            # A mask, because the compiler would turn a conditional into an unpredictable branch.
            total = np.int32(np.float32(total).view(np.int32) & (np.int32(is_new) - 1)).view(np.float32)
            totals[item] = total + weight * similarities[source, rank]
            items[np.uint64(count)] = item
            count += is_new
            eligible[item] = False
    return count


@compile_eagerly((float32[::1], int64, float32))
def _count_at_least(scores: Floats, length: int, threshold: np.float32) -> np.int32:
    count = np.int32(0)
    for index in range(np.uint64(length)):
        count = np.int32(count + np.int32(scores[index] >= threshold))
    return count


@compile_eagerly((float32[::1], int64, int64, int64))
def _find_threshold(scores: Floats, length: int, min_count: int, max_count: int) -> np.float32:
    """Return a score that `min_count` to `max_count` of `scores[:length]` reach, or more if they are tied."""
    if length <= max_count:
        return np.float32(-np.inf)
    # Bisection by vectorized counts has none of the unpredictable branches of quickselect.
    max_bits = np.int32(0)
    for index in range(np.uint64(length)):
        max_bits = max(max_bits, np.int32(np.float32(scores[index]).view(np.int32) & 0x7FFFFFFF))
    high = np.int32(max_bits).view(np.float32)
    low = -high
    threshold = high / np.float32(4)
    for _ in range(MAX_BISECTION_COUNT):
        count = _count_at_least(scores, length, threshold)
        if count < min_count:
            high = threshold
        elif count > max_count:
            low = threshold
        else:
            return threshold
        threshold = (low + high) / np.float32(2) if low >= 0 or high <= 0 else np.float32(0)
    return low


@compile_eagerly((*_TABLE, _QUERIES, float32[::1], readonly_array(int32), boolean[::1], int32[::1], int64))
def _compute_top_keys(
    neighbours: Int32s,
    similarities: Floats,
    popularity: Floats,
    queries: SparseQueries,
    totals: Floats,
    excluded_items: Int32s,
    eligible: Mask,
    popular_items: Int32s,
    count: int,
) -> NDArray[np.float64]:
    """Return [batch, more than `count`] sort keys of `kernels`, which include those of each query's best items."""
    keys = np.full((len(queries), count + 8 + count // 5), -np.inf)
    capacity = excluded_items.shape[1] + min(len(eligible), queries.shape[1] * neighbours.shape[1]) + count + 1
    items, scores, selected = np.empty(capacity, np.int32), np.empty(capacity, np.float32), np.empty(capacity, np.int32)
    row_keys = np.empty(capacity, np.float64)
    key_bits, max_popularity = row_keys.view(np.int64), popularity[popular_items[0]] if len(popular_items) else 0
    for row in range(len(queries)):
        start = append_eligible_items(excluded_items, row, eligible, items, 0)
        stop = _sum_similarities(neighbours, similarities, queries, row, totals, eligible, items, start)
        popularity_weight, length = queries[row, 0].weight, stop - start
        for index in range(np.uint64(length)):
            item = np.uint32(items[np.uint64(start) + index])
            scores[index] = totals[item] + popularity_weight * popularity[item]
        if _count_at_least(scores, length, np.float32(popularity_weight * max_popularity)) < count:
            for item in popular_items:
                if eligible[item]:
                    items[start + length], scores[length] = item, popularity_weight * popularity[item]
                    length += 1
                    if start + length == stop + count:
                        break
        threshold, selected_count = _find_threshold(scores, length, count, keys.shape[1]), 0
        for index in range(np.uint64(length)):
            selected[np.uint64(selected_count)] = index
            selected_count += scores[index] >= threshold
        for index in range(selected_count):
            row_keys[index] = scores[selected[index]]
        for index in range(selected_count):
            key_bits[index] |= items[start + selected[index]]
        if selected_count > keys.shape[1]:
            row_keys[:selected_count] = np.sort(row_keys[:selected_count])[::-1]
        for index in range(min(selected_count, keys.shape[1])):
            keys[row, index] = row_keys[index]
        for index in range(np.uint64(stop)):
            eligible[np.uint32(items[index])] = True
    return keys


@compile_eagerly((*_TABLE, _QUERIES, float32[::1], int32[:, ::1]))
def _score_items(
    neighbours: Int32s, similarities: Floats, popularity: Floats, queries: SparseQueries, totals: Floats, items: Int32s
) -> Floats:
    scores = np.empty(items.shape, np.float32)
    for row in range(len(items)):
        for column in range(items.shape[1]):
            totals[np.uint32(items[row, column])] = 0
        for column in range(queries.shape[1]):
            _prefetch_neighbours(neighbours, similarities, queries, row, column + PREFETCH_DISTANCE)
            source, weight = np.uint32(queries[row, column].item), queries[row, column].weight
            for rank in range(neighbours.shape[1] if source else 0):
                totals[np.uint32(neighbours[source, rank])] += weight * similarities[source, rank]
        for column in range(items.shape[1]):
            item = np.uint32(items[row, column])
            scores[row, column] = totals[item] + queries[row, 0].weight * popularity[item]
    return scores


@compile_eagerly((*_TABLE, _QUERIES, float32[::1], boolean[::1]))
def _compute_added_squares(
    neighbours: Int32s, similarities: Floats, popularity: Floats, queries: SparseQueries, totals: Floats, eligible: Mask
) -> NDArray[np.float64]:
    """Return what each query's similarities add to the sum of its squared scores."""
    squares = np.zeros(len(queries))
    items = np.empty(min(len(eligible), queries.shape[1] * neighbours.shape[1]) + 1, np.int32)
    for row in range(len(queries)):
        for index in range(_sum_similarities(neighbours, similarities, queries, row, totals, eligible, items, 0)):
            item = items[index]
            squares[row] += totals[item] * (totals[item] + 2 * queries[row, 0].weight * popularity[item])
            eligible[item] = True
    return squares

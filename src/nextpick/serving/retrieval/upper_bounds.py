"""Exact search by pruning: bound every item's score from above, and keep the items whose bound reaches the top k.

A score is its projection on the table's principal axes plus a residual, which is at most the product of the two
vectors' residual norms (Li et al. 2017, FEXIPRO). Embeddings have unit length, with a bias as their last column.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numba import int32, int64

from nextpick.serving.retrieval.brute_force import INT7_MAX
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.serving.runtime import CPU
from nextpick.utils.arrays import Floats, Int32s, Ints, split_into_chunks
from nextpick.utils.jit import compile_eagerly, readonly_array

AXIS_COUNT = 86  # with the bias and the residual norm, 88 of the 128 columns
SAMPLE_SIZE = 50_000  # items from which the axes are estimated
SCORE_TOLERANCE = 0.001  # covers fp32 rounding
CANDIDATE_COUNT_BUCKETS = 0, 96, 256, 1024
VECTOR_WIDTH = 64  # queries compared as one block. For fewer queries, brute force is faster.
QUERY_BATCH_SIZE = 512
BOUND_BATCH_SIZE = 1 << 18  # small enough to stay in the CPU cache
UNREACHABLE_THRESHOLD = np.iinfo(np.int32).max


class UpperBoundIndex:
    def __init__(self, graph: bytes, table: ItemEmbeddings) -> None:
        self._session = CPU.open_session(graph)
        sample = to_float32(table[:: max(1, len(table) // SAMPLE_SIZE), :-1])
        self._axes = np.linalg.eigh(sample.T @ sample).eigenvectors[:, -AXIS_COUNT:].copy()
        chunks = split_into_chunks(len(table), SAMPLE_SIZE)
        projections = (self._project_vectors(to_float32(table[rows])) for rows in chunks)
        extremes = np.vstack([(projected.min(axis=0), projected.max(axis=0)) for projected in projections])
        self._scales = (np.ptp(extremes, axis=0) / 255).clip(1e-6)
        self._center = extremes.min(axis=0) + 128 * self._scales
        self._quantized_table, self._max_norm = np.empty((len(table), len(self._scales)), np.uint8), 0.0
        for rows in chunks:
            centered = self._project_vectors(to_float32(table[rows])) - self._center
            quantized = np.rint(centered / self._scales).clip(-128, 127)
            self._quantized_table[rows] = quantized + 128
            self._max_norm = max(self._max_norm, float(np.linalg.norm(quantized, axis=1).max()))

    def find_candidates(self, embeddings: Floats, min_scores: Floats) -> Iterator[tuple[Ints, Int32s]]:
        """Yield groups of rows with the items that may reach their `min_scores`. Rows with too many are omitted."""
        for start in range(0, len(embeddings), QUERY_BATCH_SIZE):
            chunk = slice(start, start + QUERY_BATCH_SIZE)
            candidates, counts = self._search_chunk(embeddings[chunk], min_scores[chunk])
            # Rows are bucketed by candidate count, because each costs as much as the longest in its group.
            for min_count, max_count in pairwise(CANDIDATE_COUNT_BUCKETS):
                if len(rows := np.flatnonzero((counts >= min_count) & (counts < max_count))):
                    yield start + rows, candidates[rows, :max_count]

    def _search_chunk(self, embeddings: Floats, min_scores: Floats) -> tuple[Int32s, Ints]:
        projected = self._project_vectors(embeddings)
        scaled = projected * self._scales
        units = np.abs(scaled).max(axis=1).clip(1e-9) / INT7_MAX
        quantized = np.rint(scaled / units[:, None]).astype(np.int8)
        # The most that quantizing the items, and then the query, can subtract from a bound.
        max_error = np.abs(scaled).sum(axis=1) / 2
        max_error += np.linalg.norm(scaled - quantized * units[:, None], axis=1) * self._max_norm
        thresholds = (min_scores - max_error - SCORE_TOLERANCE - projected @ self._center) / units
        thresholds = (thresholds + 128 * quantized.sum(axis=1)).clip(-(2**30), 2**30).astype(np.int32)
        padding = 0, -len(embeddings) % VECTOR_WIDTH
        columns = np.pad(quantized.T, [(0, 0), padding]).copy()
        thresholds = np.pad(thresholds, padding, constant_values=UNREACHABLE_THRESHOLD)
        candidates = np.zeros((len(embeddings), CANDIDATE_COUNT_BUCKETS[-1]), np.int32)
        counts = np.zeros(len(embeddings), np.int64)
        for items in split_into_chunks(len(self._quantized_table), BOUND_BATCH_SIZE // len(thresholds)):
            [bounds] = self._session.run(["bounds"], {"items": self._quantized_table[items], "queries": columns})
            _collect_candidates(bounds, thresholds, items.start, candidates, counts)
        return candidates, counts

    def _project_vectors(self, vectors: Floats) -> Floats:
        directions, biases = vectors[:, : len(self._axes)], vectors[:, len(self._axes)]
        projected = directions @ self._axes
        residual_norms = np.sqrt((np.vecdot(directions, directions) - np.vecdot(projected, projected)).clip(0))
        return np.column_stack([projected, biases, residual_norms])


@compile_eagerly((readonly_array(int32), int32[::1], int64, int32[:, ::1], int64[::1]))
def _collect_candidates(bounds: Int32s, thresholds: Int32s, first_item: int, candidates: Int32s, counts: Ints) -> None:
    """Append each item whose `bounds` [items, queries] reach a query's threshold to that row, until it is full."""
    for item in range(len(bounds)):
        row = bounds[item]
        # Most blocks have no candidate. Unsigned indices and no branch let the compiler vectorize that check.
        for start in range(np.uint64(0), np.uint64(len(thresholds)), np.uint64(VECTOR_WIDTH)):
            has_candidate = np.int32(0)
            for lane in range(np.uint64(VECTOR_WIDTH)):
                has_candidate |= np.int32(row[start + lane] >= thresholds[start + lane])
            if has_candidate:
                for query in range(start, start + np.uint64(VECTOR_WIDTH)):
                    if row[query] >= thresholds[query]:
                        candidates[query, counts[query]] = first_item + item
                        counts[query] += 1
                        if counts[query] == candidates.shape[1]:
                            thresholds[query] = UNREACHABLE_THRESHOLD

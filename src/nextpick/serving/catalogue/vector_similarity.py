"""Finds the known items whose vectors have the highest cosine similarity to those of new items."""

from collections.abc import Iterator

import numpy as np

from nextpick.serving.catalogue.item_vectors import decode_unit_vectors
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.utils.arrays import Ints

SCAN_BATCH_SIZE = 4096  # rows; a few milliseconds of work


class VectorSearch:
    """A brute-force search for the `count` nearest of `candidate_rows` to each of `query_rows`, run in bounded steps.

    Each of `query_rows` must have a vector. Vectors are compared only if their dimensions are equal.
    """

    def __init__(self, catalogue: ReleaseCatalogue, query_rows: list[int], candidate_rows: Ints, count: int) -> None:
        self._catalogue, self._query_rows, self._unscanned_rows = catalogue, query_rows, candidate_rows
        queries = catalogue.get_vectors(np.array(query_rows))
        self._query_dims, self._queries = queries["dim"][:, None], decode_unit_vectors(queries)
        self._best_rows = np.zeros((len(query_rows), count), np.int64)
        self._best_scores = np.zeros((len(query_rows), count), np.float32)  # descending

    def scan_batch(self) -> bool:
        """Score up to SCAN_BATCH_SIZE candidates. Return True once all are scored."""
        rows, self._unscanned_rows = np.split(self._unscanned_rows, [SCAN_BATCH_SIZE])
        candidates = self._catalogue.get_vectors(rows)
        rows, candidates = rows[candidates["dim"] > 0], candidates[candidates["dim"] > 0]
        scores = self._queries @ decode_unit_vectors(candidates).T
        is_better = (scores > self._best_scores[:, -1:]) & (self._query_dims == candidates["dim"])
        for query_index in np.flatnonzero(is_better.any(axis=1)).tolist():
            columns = np.flatnonzero(is_better[query_index])
            merged_scores = np.concatenate([self._best_scores[query_index], scores[query_index, columns]])
            merged_rows = np.concatenate([self._best_rows[query_index], rows[columns]])
            best = (-merged_scores).argsort()[: self._best_rows.shape[1]]
            self._best_scores[query_index], self._best_rows[query_index] = merged_scores[best], merged_rows[best]
        return not len(self._unscanned_rows)

    def iter_results(self) -> Iterator[tuple[int, Ints]]:
        """Yield each query row with its nearest rows, best first, omitting those under half as similar as the best."""
        for query_row, rows, scores in zip(self._query_rows, self._best_rows, self._best_scores, strict=True):
            yield query_row, rows[scores > scores[0] / 2]

"""Completes the neighbour index's lists from the items that rank high for most queries, as the day's news does."""

import numpy as np
from numba import boolean, float32, int32, int64

from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.retrieval.base import ScoredItems, SearchBatch
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.serving.retrieval.kernels import append_eligible_items
from nextpick.storage.object_store import CorruptDataError
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask, split_into_chunks
from nextpick.utils.jit import compile_eagerly, readonly_array

SCORING_BATCH_SIZE = 128  # queries, whose scores then stay in the CPU cache

_INDICES = readonly_array(int32)


class FrequentItems:
    """One matrix product scores them all, at a tenth of the cost for each item of scoring scattered candidates."""

    def __init__(self, files: ArtifactBundle, item_embeddings: ItemEmbeddings) -> None:
        self._items = items = files.read_array(artifacts.FREQUENT_ITEMS)
        if not 0 < items.min() <= items.max() < len(item_embeddings):
            raise CorruptDataError(
                f"{artifacts.FREQUENT_ITEMS} has indices from {items.min()} to {items.max()}; "
                f"expected 1 to {len(item_embeddings) - 1}."
            )
        self._embeddings = to_float32(item_embeddings[items])

    def merge_items(self, batch: SearchBatch, ranked: ScoredItems, eligible: Mask) -> None:
        """Insert into `ranked` the `eligible` items that outscore the end of a list.

        Session items and boosted items must have been candidates for `ranked`, because their scores here lack a term.
        """
        items, embeddings = self._items, self._embeddings
        for rows in split_into_chunks(len(batch), SCORING_BATCH_SIZE):
            scores = batch.embeddings[rows, : embeddings.shape[1]] @ embeddings.T
            skipped = batch.excluded_items[rows], batch.session_items[rows]
            _insert_items(items, scores, *skipped, eligible, ranked.item_indices[rows], ranked.scores[rows])


@compile_eagerly(
    (readonly_array(int32, 1), float32[:, ::1], _INDICES, _INDICES, boolean[::1], int64[:, ::1], float32[:, ::1])
)
def _insert_items(
    items: Int32s,
    scores: Floats,
    excluded_items: Int32s,
    session_items: Int32s,
    eligible: Mask,
    ranked_items: Ints,
    ranked_scores: Floats,
) -> None:
    listed_items, last = ranked_items.astype(np.int32), ranked_items.shape[1] - 1
    cleared_items = np.empty(excluded_items.shape[1] + session_items.shape[1] + listed_items.shape[1], np.int32)
    for row in range(len(scores)):
        cleared_count = append_eligible_items(excluded_items, row, eligible, cleared_items, 0)
        cleared_count = append_eligible_items(session_items, row, eligible, cleared_items, cleared_count)
        cleared_count = append_eligible_items(listed_items, row, eligible, cleared_items, cleared_count)
        min_score = ranked_scores[row, last]
        for column in range(len(items)):
            score = scores[row, column]
            if score > min_score and eligible[items[column]]:
                rank = last
                while rank and ranked_scores[row, rank - 1] < score:
                    ranked_items[row, rank] = ranked_items[row, rank - 1]
                    ranked_scores[row, rank] = ranked_scores[row, rank - 1]
                    rank -= 1
                ranked_items[row, rank], ranked_scores[row, rank] = items[column], score
                min_score = ranked_scores[row, last]
        for index in range(cleared_count):
            eligible[cleared_items[index]] = True

"""Retrievers for models whose score is not a dot product with an item embedding."""

import numpy as np

from nextpick.serving.retrieval.base import ItemFilter, Retriever, ScoredItems, SearchBatch, select_top_items
from nextpick.serving.retrieval.kernels import FLOAT32_MAX
from nextpick.serving.retrieval.top_k import select_top_k
from nextpick.serving.runtime import InferenceSession
from nextpick.utils.arrays import Floats, Ints

MIN_RESCORED_COUNT = 200


class DenseScoreRetriever:
    """A `Retriever` for a model with no item embeddings, whose query embedding is the score of every item."""

    def __init__(self, item_count: int) -> None:
        self._all_items = np.arange(item_count) > 0

    def retrieve_candidates(
        self, batch: SearchBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        count, eligible = count + overfetch_count, item_filter.mask if item_filter else self._all_items
        top_items = select_top_k(batch.embeddings, batch.excluded_items, eligible, count, -FLOAT32_MAX)
        candidates = top_items.astype(np.int64)
        return select_top_items(candidates, self.score_candidates(batch, candidates), count)

    def score_candidates(self, batch: SearchBatch, item_indices: Ints) -> Floats:
        return np.take_along_axis(batch.embeddings, item_indices, 1)


class RescoringRetriever:
    """A `Retriever` whose `first_stage` only approximates the score that the graph in `session` computes."""

    def __init__(self, first_stage: Retriever, session: InferenceSession) -> None:
        self._first_stage, self._session = first_stage, session

    def retrieve_candidates(
        self, batch: SearchBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        count += overfetch_count
        candidates, _ = self._first_stage.retrieve_candidates(batch, max(2 * count, MIN_RESCORED_COUNT), item_filter)
        return select_top_items(candidates, self.score_candidates(batch, candidates), count)

    def score_candidates(self, batch: SearchBatch, item_indices: Ints) -> Floats:
        return self._session.run(None, {"queries": batch.embeddings, "candidates": item_indices})[0]

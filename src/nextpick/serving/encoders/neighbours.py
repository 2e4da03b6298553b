"""The query encoder of the models that store each item's nearest neighbours."""

import numpy as np

from nextpick.features.user_history import UserHistoryBatch
from nextpick.serving.encoders.base import ComponentQueries, EncoderInputs
from nextpick.serving.encoders.history import select_positive_items
from nextpick.serving.encoders.negative_items import MAX_NEGATIVE_ITEMS, compute_negative_scales
from nextpick.serving.retrieval.neighbour_retriever import QUERY_TERM, NeighbourRetriever, SparseQueries
from nextpick.utils.arrays import Ints


class NeighbourEncoder:
    """A `QueryEncoder` whose embeddings are `SparseQueries`. Items rated below `min_rating` are hidden from it."""

    def __init__(self, retriever: NeighbourRetriever, min_rating: float = 0) -> None:
        self._retriever, self._min_rating = retriever, min_rating
        self._has_popularity = bool(retriever.table.popularity.any())

    def encode_queries(self, inputs: EncoderInputs) -> ComponentQueries:
        assert inputs.histories is not None
        items = select_positive_items(inputs.histories, self._min_rating).items
        has_signal = items[:, 0] > 0 if self._has_popularity else self._retriever.table.neighbours[items, 0].any(axis=1)
        # `subtract_negative_items` must keep the width, so the last columns are reserved for it.
        negative_counts = [len(query.negative_items) for query in inputs.queries if query.negative_items]
        reserved_count = min(MAX_NEGATIVE_ITEMS, max(negative_counts, default=0))
        return ComponentQueries(
            _build_queries(items, 1, reserved_count), has_signal, np.zeros((len(items), 0), np.int32)
        )

    def encode_negative_items(self, item_indices: Ints) -> SparseQueries:
        return _build_queries(item_indices, popularity_weight=0)

    def subtract_negative_items(
        self, embeddings: SparseQueries, negative_embeddings: SparseQueries, item_indices: Ints
    ) -> SparseQueries:
        norms, negative_norms = map(self._retriever.compute_norms, (embeddings, negative_embeddings))
        terms = negative_embeddings[:, 1:].copy()
        # A negative item weighs no more than a liked one, as in `HistoryEncoder`.
        terms["weight"] *= -compute_negative_scales(norms, negative_norms, item_indices, max_scale=1)
        return np.hstack([embeddings[:, : -terms.shape[1]], terms])

    def encode_histories(self, histories: UserHistoryBatch[np.ndarray]) -> SparseQueries:
        return _build_queries(histories.items, popularity_weight=1)


def _build_queries(item_indices: Ints, popularity_weight: float, reserved_count: int = 0) -> SparseQueries:
    queries = np.zeros((len(item_indices), 1 + item_indices.shape[1] + reserved_count), QUERY_TERM)
    terms = queries[:, 1 : 1 + item_indices.shape[1]]
    terms["item"], terms["weight"] = item_indices, item_indices > 0
    queries["weight"][:, 0] = popularity_weight
    return queries

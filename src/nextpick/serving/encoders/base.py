"""The `QueryEncoder` interface, and the batches that it takes and returns."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nextpick.features.user_history import UserHistoryBatch
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.runtime import DeviceRows
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask


class EncoderInputs(NamedTuple):
    queries: Sequence[RecommendationQuery]
    histories: UserHistoryBatch[np.ndarray] | None = None  # only for a release that reads user histories
    is_in_order: bool = True  # whether each `cache_row` is that of one session, whose events come in order


class ComponentQueries(NamedTuple):
    """A batch of queries, as one component of a release encodes them."""

    embeddings: Floats  # [batch, width]
    has_signal: Mask  # [batch]; False where the component knows nothing about the user
    session_items: Int32s  # [batch, any], newest first; it has no columns for a history model
    device_embeddings: DeviceRows | None = None  # a copy of `embeddings`, to be dropped if they are modified

    def select_rows(self, rows: Ints) -> ComponentQueries:
        return ComponentQueries(self.embeddings[rows], self.has_signal[rows], self.session_items[rows])


class QueryEncoder(Protocol):
    def encode_queries(self, inputs: EncoderInputs) -> ComponentQueries:
        """Return one row for each of `inputs.queries`, in order."""

    def encode_negative_items(self, item_indices: Ints) -> Floats:
        """Return, for each row of `item_indices`, a query embedding that scores items by their similarity to it."""

    def subtract_negative_items(self, embeddings: Floats, negative_embeddings: Floats, item_indices: Ints) -> Floats:
        """Return `embeddings`, moved away from `negative_embeddings`, the encoding of `item_indices`."""

"""The query encoder of collaborative and hybrid models."""

from collections.abc import Sequence

import numpy as np

from nextpick.features.user_history import UserHistoryBatch, filter_histories
from nextpick.serving.encoders.base import ComponentQueries, EncoderInputs
from nextpick.serving.encoders.negative_items import subtract_negative_embeddings
from nextpick.serving.runtime import InferenceSession
from nextpick.utils.arrays import Floats, Ints


class HistoryEncoder:
    """A `QueryEncoder` that reads a user's whole history. Items rated below `min_rating` are hidden from it."""

    def __init__(
        self,
        session: InferenceSession,
        min_rating: float = 0,
        metadata_inputs: Sequence[str] = (),
        positive_value: float = 1,
    ) -> None:
        """`metadata_inputs` names the inputs from which the model can recommend to a user with no history.

        `positive_value` is a history value that the model reads as a like.
        """
        self._positive_value = positive_value
        self._session, self._min_rating, self._metadata_inputs = session, min_rating, metadata_inputs
        self._input_names = [graph_input.name for graph_input in session.get_inputs()]

    def encode_queries(self, inputs: EncoderInputs) -> ComponentQueries:
        assert inputs.histories is not None
        histories = select_positive_items(inputs.histories, self._min_rating)
        embeddings, has_signal = self.encode_histories(histories), histories.items[:, 0] > 0
        for name in self._metadata_inputs:
            has_signal |= getattr(histories, name)[:, 0] > 0
        no_session_items = np.zeros((len(embeddings), 0), np.int32)
        return ComponentQueries(embeddings, has_signal & embeddings.any(axis=1), no_session_items)

    def encode_negative_items(self, item_indices: Ints) -> Floats:
        """Return the effect that liking `item_indices` would have on an empty history."""
        items = np.pad(item_indices, [(0, 1), (0, 0)])
        values, no_metadata = np.full(items.shape, self._positive_value, np.float32), np.zeros_like(items[:, :1])
        histories = filter_histories(UserHistoryBatch(items, values, no_metadata, no_metadata), items > 0)
        embeddings = self.encode_histories(histories)
        return embeddings[:-1] - embeddings[-1]

    def subtract_negative_items(self, embeddings: Floats, negative_embeddings: Floats, item_indices: Ints) -> Floats:
        # A negative item weighs no more than a liked one, so one dislike does not outweigh a long history.
        return subtract_negative_embeddings(embeddings, negative_embeddings, item_indices, max_scale=1)

    def encode_histories(self, histories: UserHistoryBatch[np.ndarray]) -> Floats:
        return self._session.run(None, {name: getattr(histories, name) for name in self._input_names})[0]


def select_positive_items(histories: UserHistoryBatch[np.ndarray], min_rating: float) -> UserHistoryBatch[np.ndarray]:
    """Return `histories` without the items rated below `min_rating`, unless that is 0."""
    if not min_rating:
        return histories
    return filter_histories(histories, (histories.items > 0) & (histories.values >= min_rating))

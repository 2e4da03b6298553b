"""The query encoder of sequence models that are not recurrent. It encodes the whole session at every event."""

from collections.abc import Sequence
from math import nan

import numpy as np

from nextpick.features.sequence import ITEM_COLUMN, encode_interactions
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.encoders.base import ComponentQueries, EncoderInputs
from nextpick.serving.encoders.negative_items import ItemEmbeddingFeedback
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings
from nextpick.serving.runtime import InferenceSession
from nextpick.sessions.session import MAX_SESSION_EVENTS
from nextpick.utils.arrays import Ints


class SessionEncoder(ItemEmbeddingFeedback):
    """A `QueryEncoder` that skips unknown items. With `current_item_only`, it reads just the item in view."""

    def __init__(
        self,
        session: InferenceSession,
        index: VocabularyIndex,
        item_embeddings: ItemEmbeddings,
        current_item_only: bool,
    ) -> None:
        super().__init__(item_embeddings)
        self._session, self._index, self._current_item_only = session, index, current_item_only

    def encode_queries(self, inputs: EncoderInputs) -> ComponentQueries:
        events, query_rows = self._encode_known_events(inputs.queries)
        lengths = np.bincount(query_rows, minlength=len(inputs.queries))
        padded = np.zeros((len(lengths), int(lengths.max(initial=1)), events.shape[1]), np.int64)
        padded[np.arange(padded.shape[1]) < lengths[:, None]] = events
        [embeddings] = self._session.run(None, {"inputs": padded, "last_steps": np.maximum(lengths - 1, 0)})
        return ComponentQueries(embeddings, lengths > 0, np.zeros((len(lengths), 0), np.int32))

    def _encode_known_events(self, queries: Sequence[RecommendationQuery]) -> tuple[Ints, Ints]:
        """Return the inputs [events, columns] of all sessions in turn, and each event's index in `queries`."""
        sessions = [query.select_interactions(self._current_item_only)[-MAX_SESSION_EVENTS:] for query in queries]
        interactions = [interaction for session in sessions for interaction in session]
        query_rows = np.repeat(np.arange(len(sessions)), list(map(len, sessions)))
        timestamps = [interaction.timestamp for interaction in interactions]
        is_first_event = np.diff(query_rows, prepend=-1) > 0
        events = encode_interactions(
            self._index,
            item_ids=[interaction.item_id for interaction in interactions],
            event_types=[interaction.event_type for interaction in interactions],
            timestamps=timestamps,
            contexts=[interaction.context for interaction in interactions],
            previous_times=np.where(is_first_event, nan, np.roll(timestamps, 1)).tolist(),
            user_ids=[None] * len(interactions),
        )
        is_known = events[:, ITEM_COLUMN] > 0
        return events[is_known], query_rows[is_known]

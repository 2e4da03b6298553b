"""Training events as arrays, one chunk of whole sessions at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import polars as pl

from nextpick.data.chunked_frames import ChunkedFrame, ChunkSequence
from nextpick.data.sequences import lookup_item_indices
from nextpick.data.session_chunks import POSITION, spill_events
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.utils.arrays import Floats, Ints


class EventSequence(NamedTuple):
    """Training events, sorted by session. All arrays are [events]."""

    items: Ints
    sessions: Ints
    ages: Floats  # by rank in time: 0 for the newest event of the log, and 1 for the oldest


def build_event_sequences(sessions: ChunkedFrame, index: VocabularyIndex) -> Sequence[EventSequence]:
    chunks = sessions.select("session", "moment", "item_id")
    events = spill_events(chunk.with_columns(item_id=lookup_item_indices(chunk["item_id"], index)) for chunk in chunks)
    # Time order differs from session order where sessions overlap.
    ranked = events.sort_by(pl.struct("moment", POSITION)).with_row_index("rank").partition_by(pl.col("session"))
    max_rank = max(1, ranked.height - 1)

    def convert_chunk(chunk: pl.DataFrame) -> EventSequence:
        items, session_indices, ranks = (
            column.to_numpy() for column in chunk.sort(POSITION)["item_id", "session", "rank"]
        )
        return EventSequence(items, session_indices, (1 - ranks / max_rank).astype(np.float32))

    return ChunkSequence(ranked, convert_chunk)

"""The end of the training data as observations, from which a deployment's first online counts start."""

import msgspec
import polars as pl

from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.serving.online.observations import CONTEXT_LENGTH, MAX_VISITOR_TAG, Observation
from nextpick.sessions.sessionizer import MAX_TRENDING_EVENTS

MAX_OBSERVATION_COUNT = 30_000
WINDOW_SECONDS = 6 * 3600  # older events would have decayed to an eighth or less
TIME_STEP_SECONDS = 60  # timestamps are rounded down, so that they do not link an observation to an event


def export_recent_observations(positive_events: ChunkedFrame) -> bytes:
    """Return a msgpack list of `Observation`s, oldest first. `positive_events` are in order within each session."""
    timestamp, item_id = pl.col("timestamp"), pl.col("item_id").cast(pl.String)
    events = positive_events.select("session", "user_id", item_id, timestamp).reduce_chunks(_select_newest_events)
    path = pl.concat_list(item_id.shift(distance).over("session") for distance in range(1 + CONTEXT_LENGTH))
    visitor = pl.coalesce("user_id", pl.col("session").cast(pl.String))
    is_counted = (pl.int_range(pl.len()).over("session") < MAX_TRENDING_EVENTS) & pl.struct(
        visitor, item_id
    ).is_first_distinct()
    rows = (
        events.with_columns(timestamp // TIME_STEP_SECONDS * TIME_STEP_SECONDS, path=path.list.drop_nulls())
        .filter(is_counted)
        .sort(timestamp, item_id, maintain_order=True)
        .tail(MAX_OBSERVATION_COUNT)
        .select(timestamp, "path", tag=1 + pl.int_range(pl.len()) % MAX_VISITOR_TAG)
    )
    return msgspec.msgpack.encode([Observation(*row) for row in rows.iter_rows()])


def _select_newest_events(events: pl.DataFrame) -> pl.DataFrame:
    timestamp = pl.col("timestamp")
    events = events.filter(timestamp > timestamp.max() - WINDOW_SECONDS)
    return events.filter(timestamp >= timestamp.top_k(MAX_OBSERVATION_COUNT).min())

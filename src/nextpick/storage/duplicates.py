"""Detection of identical timed events, which overlapping imports and repeated sends put in the history."""

import polars as pl

from nextpick.data.chunked_frames import AnyFrame, ChunkedFrame, to_chunked_frame
from nextpick.data.sequences import SESSION_KEY
from nextpick.data.session_chunks import POSITION
from nextpick.records.events import parse_context

# Parsing one instant from a file and from a Kafka record can give floats that differ by rounding, or by the digits
# below a microsecond.
TIMESTAMP_TOLERANCE_SECONDS = 2e-6
DAY_SECONDS = 86400
_IDENTITY_COLUMNS = "item_id", "event_type", "event_id", "session_id", "user_id", "rating"
# These also distinguish events. A row with none of them, as earlier versions stored it, duplicates one that has any.
_DETAIL_COLUMNS = "recommendation_id", "order_id", "quantity", "value"


def drop_duplicates(events: ChunkedFrame) -> ChunkedFrame:
    """Apply `find_duplicates` to `events` in the order of their column POSITION. The result is in no order."""
    date_only_entries = _find_date_only_entries(events)

    def filter_chunk(chunk: pl.DataFrame) -> pl.DataFrame:
        return chunk.filter(~find_duplicates(chunk, date_only_entries))

    sorted_chunks = events.partition_by(SESSION_KEY).map_chunks(lambda chunk: chunk.sort(POSITION))
    return sorted_chunks.map_chunks(filter_chunk).materialize()


def find_duplicates(events: pl.DataFrame, date_only_entries: pl.Series | None = None) -> pl.Series:
    """Return a mask of the rows of `events` that are identical to an earlier row. `events` needs an `entry` column.

    Events without a timestamp are never duplicates, since a user may well repeat an action.
    If `events` are only part of their entries, `date_only_entries` are the entries that have no times of day.
    """
    timestamp = pl.col("timestamp")
    # Grouping by a hash first keeps the exact comparison to the few rows that need it.
    candidates = (
        events.select("timestamp", key=pl.struct(_IDENTITY_COLUMNS).hash())
        .with_row_index("row")
        .drop_nulls("timestamp")
        .sort("key", "timestamp")
        .with_columns(
            group=((pl.col("key") != pl.col("key").shift()) | (timestamp.diff() > TIMESTAMP_TOLERANCE_SECONDS))
            .fill_null(True)
            .cum_sum()
        )
        .filter(pl.col("group").is_duplicated())
        .select("row", "group")
        .sort("row")
    )
    candidates = candidates.hstack(events[candidates["row"]])
    # A file and a record serialize the same context differently: in key order, in nulls, and as 18 or "18".
    contexts = {text: repr(sorted(parse_context(text))) for text in candidates["context"].drop_nulls().unique()}
    candidates = candidates.with_columns(pl.col("context").replace(contexts).fill_null("[]"))
    identity = ["group", "context", *_IDENTITY_COLUMNS]
    # A record without a timestamp gets Kafka's, in whole milliseconds. Such events within one copy are repeated
    # actions, so each is numbered, and matches only the event with that number in another copy or import.
    # So are the events of a log that has dates but no times of day, unless they share an `event_id`.
    date_only_entries = _find_date_only_entries(events) if date_only_entries is None else date_only_entries
    is_date_only = pl.col("entry").is_in(date_only_entries.implode())
    occurrence = ((timestamp == pl.col("arrived")) | (is_date_only & pl.col("event_id").is_null())).cast(pl.Int64)
    occurrence = (occurrence * (occurrence.cum_sum() - 1)).over("entry", *identity, *_DETAIL_COLUMNS)
    has_details = pl.any_horizontal(pl.col(_DETAIL_COLUMNS).is_not_null())
    duplicate_rows = candidates.with_columns(occurrence=occurrence).filter(
        ~pl.struct("occurrence", *identity, *_DETAIL_COLUMNS).is_first_distinct()
        | (~has_details & has_details.any().over(identity))
    )["row"]
    return pl.repeat(False, events.height, eager=True).scatter(duplicate_rows, True)


def _find_date_only_entries(events: AnyFrame) -> pl.Series:
    rows = to_chunked_frame(events).select("entry", is_date_only=pl.col("timestamp") % DAY_SECONDS == 0)
    entries = rows.reduce_chunks(lambda chunk: chunk.group_by("entry").agg(pl.col("is_date_only").all()))
    return entries.filter("is_date_only")["entry"]

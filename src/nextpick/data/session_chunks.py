"""Builds the sessions of a log of any size, as a `ChunkedFrame` in which no session spans two chunks."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import polars as pl

from nextpick.config.settings import Settings
from nextpick.data.chunked_frames import AnyFrame, ChunkedFrame, Transform, add_row_index, to_chunked_frame
from nextpick.data.event_labels import drop_passive_events
from nextpick.data.sequences import SESSION_KEY, count_newest_sessions, sessionize, split_newest_sessions

POSITION = "position"  # a column that sorts events in their original order, which partitioning does not keep
MAX_LENGTH_RATIO = 10  # of a training session to the 90th percentile of session lengths
MIN_TRUNCATED_LENGTH = 100  # events


def spill_events(frames: Iterable[pl.DataFrame]) -> ChunkedFrame:
    """Return the events of `frames`, with the column POSITION."""
    return ChunkedFrame.from_frames(add_row_index(frames, POSITION))


def sessionize_chunks(events: ChunkedFrame, settings: Settings) -> ChunkedFrame:
    """Return `sessionize` of the `events` that are not passive. `events` need the column POSITION."""

    def build_sessions(chunk: pl.DataFrame) -> pl.DataFrame:
        return sessionize(drop_passive_events(chunk, settings), settings.session_timeout)

    return group_into_sessions(events, SESSION_KEY, build_sessions, ["moment", "timestamp"])


def group_into_sessions(
    events: ChunkedFrame, key: pl.Expr, build_sessions: Transform, time_columns: Sequence[str]
) -> ChunkedFrame:
    """Return `build_sessions` of all `events`, without POSITION. Events with different keys share no session.

    `build_sessions` must number its sessions from 0, by their first event in the order of `time_columns` and POSITION.
    """
    order = [*time_columns, POSITION]

    def add_session_starts(chunk: pl.DataFrame) -> pl.DataFrame:
        sessions = build_sessions(chunk.sort(POSITION))
        starts = sessions.select("session", *order).sort(order).filter(pl.col("session").is_first_distinct())
        return sessions.with_columns(start=starts.select(order).to_struct().gather(sessions["session"])).drop(POSITION)

    sessions = events.partition_by(key).map_chunks(add_session_starts).materialize()
    return ChunkedFrame.from_frames(_number_sessions(sessions.sort_by(pl.col("start"))))


def truncate_long_sessions(sessions: ChunkedFrame) -> ChunkedFrame:
    """Truncate the sessions of outlying length, so that a bot cannot dominate the training data."""
    if not sessions.height:
        return sessions
    histogram = sessions.select(length=pl.col("session").unique_counts()).count_values("length").sort("length")
    lengths, cumulative_counts = histogram["length"], histogram["count"].cum_sum()
    p90_length = lengths[cumulative_counts.search_sorted(int(0.9 * (cumulative_counts[-1] - 1)), "right")]
    if lengths[-1] <= (max_length := max(MIN_TRUNCATED_LENGTH, MAX_LENGTH_RATIO * p90_length)):
        return sessions
    return sessions.filter(pl.int_range(pl.len()).over("session") < max_length).materialize()


def count_sessions(sessions: ChunkedFrame) -> int:
    return int(sessions.sum_values(pl.col("session").n_unique()))


def count_cases(sessions: ChunkedFrame) -> int:
    """Count the prediction targets, which are all events but the first of each session."""
    return sessions.height - count_sessions(sessions)


def count_sessions_by_value(sessions: AnyFrame, column: str) -> pl.DataFrame:
    """Return each value of `column`, and the `count` of sessions that contain it."""
    return to_chunked_frame(sessions).select("session", column).map_chunks(pl.DataFrame.unique).count_values(column)


def collect_newest_sessions(sessions: ChunkedFrame, fraction: float, max_count: int) -> pl.DataFrame:
    """Return the newest sessions of `split_newest_sessions`."""
    newest_count = count_newest_sessions(count_sessions(sessions), fraction, max_count)
    select_newest = partial(split_newest_sessions, fraction=1, max_count=newest_count)
    return sessions.reduce_chunks(lambda rows: select_newest(rows).newest if rows.height else rows)


def _number_sessions(chunks: ChunkedFrame) -> Iterator[pl.DataFrame]:
    session_count = 0
    for chunk in chunks:
        session_indices = chunk["start"].struct[POSITION].rle_id().cast(pl.Int64) + session_count
        session_count += session_indices.n_unique()
        yield chunk.with_columns(session=session_indices).drop("start")

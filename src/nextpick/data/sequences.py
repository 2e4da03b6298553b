"""Groups frames of events into sessions, and encodes the sessions as inputs of sequence models."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.features.sequence import encode_interactions
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.utils.arrays import Ints, Mask

ENCODE_CHUNK_ROWS = 200_000
SESSION_KEY = pl.coalesce("session_id", pl.lit("\0") + pl.col("user_id"))
# All events of a session belong to the user who logs in during it.
SESSION_USER_ID = pl.col("user_id").backward_fill().forward_fill().over("session")


class SessionSplit(NamedTuple):
    older: pl.DataFrame
    newest: pl.DataFrame


@dataclass(frozen=True)
class EncodedSessions:
    """Session i is `inputs[starts[i] : starts[i] + lengths[i]]`, oldest event first."""

    inputs: Ints  # [events, input width]
    starts: Ints
    lengths: Ints
    is_new: Mask | None = (
        None  # for a warm start: whether the session has an event that the parent release has not seen
    )


def sessionize(events: pl.DataFrame, session_timeout: float) -> pl.DataFrame:
    """Sort `events` by session, drop duplicates, and add the columns `session` and `moment` (EFFECTIVE_TIME).

    Sessions are numbered from 0 by their start. This is the vectorised equivalent of `sessions.sessionizer`.
    A property test checks that the two give the same sessions for events in timestamp order.
    """
    is_new_key = pl.col("key_index").ne_missing(pl.col("key_index").shift())
    # An activity period ends at a timeout, and a segment ends at a timeout or at a change of account.
    starts_period = is_new_key | (pl.col("timestamp").diff() > session_timeout).fill_null(False)
    is_other_account = pl.col("user_id") != pl.col("user_id").forward_fill().shift().over("period")
    # The lines of a flattened order share an `event_id`.
    is_duplicate = pl.col("event_id").is_not_null() & ~pl.struct("segment", "event_id", "item_id").is_first_distinct()
    has_users = events["user_id"].is_not_null().any()
    return (
        events.with_columns(moment=EFFECTIVE_TIME)
        .sort("moment", "timestamp", maintain_order=True)
        .with_row_index("row")
        .with_columns(key_index=pl.col("row").min().over(SESSION_KEY))
        .sort("key_index", pl.coalesce("timestamp", "arrived"), "row")
        .with_columns(period=starts_period.cum_sum())
        .with_columns(segment=(starts_period | (is_other_account.fill_null(False) if has_users else False)).cum_sum())
        .filter(~is_duplicate)
        .with_columns(session=pl.col("row").min().over("segment").rank("dense").cast(pl.Int64) - 1)
        .sort("session", maintain_order=True)
        .drop("row", "key_index", "period", "segment")
    )


def count_newest_sessions(session_count: int, fraction: float, max_count: int | None) -> int:
    return max(1, min(round(session_count * fraction), max_count or session_count))


def split_newest_sessions(sessions: pl.DataFrame, fraction: float, max_count: int | None = None) -> SessionSplit:
    """Split off the newest `fraction` of the sessions: at least one, and at most `max_count`."""
    session_indices = sessions["session"].unique().sort()
    newest_count = count_newest_sessions(len(session_indices), fraction, max_count)
    is_older = pl.col("session") < session_indices[-newest_count]
    return SessionSplit(sessions.filter(is_older), sessions.filter(~is_older))


def lookup_item_indices(item_ids: pl.Series, index: VocabularyIndex) -> Ints:
    """Look up only the distinct `item_ids`, because a long column would take gigabytes as Python strings."""
    distinct_ids = item_ids.unique()
    indices = pl.Series(index.get_item_indices(distinct_ids.to_list()))
    return item_ids.replace_strict(distinct_ids, indices).cast(pl.Int64).to_numpy(writable=True)


def index_item_counts(counts: pl.DataFrame, index: VocabularyIndex) -> Ints:
    """Return the column `count` by item index, given a row for each distinct `item_id` of the vocabulary."""
    item_counts = np.zeros(len(index.vocabulary.items) + 1, np.int64)
    item_counts[lookup_item_indices(counts["item_id"], index)] = counts["count"]
    return item_counts


def encode_sessions(sessions: pl.DataFrame, index: VocabularyIndex) -> EncodedSessions:
    is_first_event = pl.col("session").is_first_distinct()
    columns = sessions.select(
        "item_id",
        "event_type",
        pl.col("timestamp").fill_null(np.nan),
        "context",
        previous_time=pl.when(~is_first_event).then(pl.col("timestamp").shift()).fill_null(np.nan),
        user_id=pl.col("user_id").forward_fill().over("session") if index.vocabulary.users else "user_id",
    )
    chunks = [
        encode_interactions(index, *(column.to_list() for column in chunk.iter_columns()))
        for chunk in columns.iter_slices(ENCODE_CHUNK_ROWS)
    ]
    return index_sessions(np.concatenate(chunks), sessions["session"])


def index_sessions(inputs: Ints, session_indices: pl.Series) -> EncodedSessions:
    """`session_indices` [events] are those of the rows of `inputs`, with each session in one run."""
    starts = session_indices.is_first_distinct().arg_true().to_numpy().astype(np.int64)
    return EncodedSessions(inputs, starts, np.diff(starts, append=len(inputs)))

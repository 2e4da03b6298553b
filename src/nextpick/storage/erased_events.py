"""Applies the erasure log to a frame of events. It is apart from `erasures`, which workers import without polars."""

from collections.abc import Callable
from functools import partial

import polars as pl

from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.data.sequences import SESSION_KEY
from nextpick.storage.erasures import ErasureLog


def drop_erased_events(events: pl.DataFrame, erasures: ErasureLog) -> pl.DataFrame:
    """Drop the `events` that `erasures` cover. An event without a timestamp counts as older than any cutoff."""
    if not erasures.count:
        return events
    user_cutoff = _map_to_cutoffs(events["user_id"], erasures.get_cutoff)
    session_cutoff = _map_to_cutoffs(events["session_id"], partial(erasures.get_cutoff, None))
    # `events` may link an erased user to a session that the history did not have at the time of the erasure.
    linked_cutoff = pl.when(pl.col("session_id").is_not_null()).then(user_cutoff.max().over("session_id"))
    anonymous_cutoff = pl.max_horizontal(session_cutoff, linked_cutoff)
    cutoff = pl.when(pl.col("user_id").is_null()).then(anonymous_cutoff).otherwise(user_cutoff)
    return events.filter(cutoff.is_null() | (pl.col("timestamp").is_not_null() & (cutoff < EFFECTIVE_TIME)))


def drop_erased_chunk_events(events: ChunkedFrame, erasures: ErasureLog) -> ChunkedFrame:
    """Apply `drop_erased_events`, which needs each session whole. The result is in no order."""
    if not erasures.count:
        return events
    return events.partition_by(SESSION_KEY).map_chunks(partial(drop_erased_events, erasures=erasures)).materialize()


def _map_to_cutoffs(ids: pl.Series, get_cutoff: Callable[[str], float]) -> pl.Expr:
    cutoffs = {value: cutoff for value in ids.drop_nulls().unique() if (cutoff := get_cutoff(value)) > 0}
    return pl.col(ids.name).replace_strict(cutoffs, default=None, return_dtype=pl.Float64)

"""Regroups any amount of users' activity on disk, so that only one shard of it is in memory at once.

A row is an event, or else a withholding entry with its `reason`, or else just a `user_id`.
"""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import polars as pl

from nextpick.config.event_types import EventTypes
from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.features.rating_range import RatingRange
from nextpick.sessions.withheld_items import VariantSelector, WithheldItems, WithholdingEntry, list_reasons
from nextpick.storage.erased_events import drop_erased_events
from nextpick.storage.erasures import ErasureLog

SESSION_SHARD_COUNT = 64
ACTIVITY_SCHEMA = pl.Schema(
    {
        **dict.fromkeys(["user_id", "session_id", "item_id", "event_type", "reason"], pl.String),
        **dict.fromkeys(["rating", "timestamp", "arrived"], pl.Float64),
    }
)


class FrameShards:
    """Frames in the new directory `directory`, grouped by a shard number."""

    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self._directory, self._paths = directory, defaultdict[int, list[Path]](list)

    def add_frame(self, frame: pl.DataFrame, shard: pl.Expr) -> None:
        for (number,), rows in frame.with_columns(shard=shard).partition_by("shard", as_dict=True).items():
            paths = self._paths[number]
            paths.append(self._directory / f"{number}-{len(paths)}.parquet")
            rows.drop("shard").write_parquet(paths[-1], compression="lz4", statistics=False)

    def read_shard(self, number: int) -> pl.DataFrame | None:
        """Return the rows of shard `number` in the order in which they were added, or None if it has none."""
        paths = self._paths.get(number)
        return pl.read_parquet(paths, glob=False, hive_partitioning=False) if paths else None


class ActivitySpool:
    """Collects activity in `directory`, and returns it without erased rows and with anonymous events attributed."""

    def __init__(self, directory: Path, erasures: ErasureLog, session_timeout: float) -> None:
        self._shards, self._erasures, self._session_timeout = FrameShards(directory), erasures, session_timeout

    def add_frame(self, frame: pl.DataFrame) -> None:
        """Add rows that have any of the columns of ACTIVITY_SCHEMA."""
        columns = (
            pl.col(name) if name in frame.columns else pl.lit(None, dtype).alias(name)
            for name, dtype in ACTIVITY_SCHEMA.items()
        )
        self._shards.add_frame(frame.select(columns), pl.coalesce("session_id", "user_id").hash() % SESSION_SHARD_COUNT)

    def iter_frames(self) -> Iterator[pl.DataFrame]:
        """Yield the rows that have a user, with the column `time`. A user's rows may be in several frames."""
        for number in range(SESSION_SHARD_COUNT):
            if (rows := self._shards.read_shard(number)) is not None:
                rows = drop_erased_events(rows, self._erasures).with_columns(time=EFFECTIVE_TIME)
                is_linked = pl.col("user_id").is_null().any().over("session_id") & pl.col("session_id").is_not_null()
                linked = fill_user_ids(rows.filter(is_linked), self._session_timeout)
                yield pl.concat([rows.filter(~is_linked), linked]).drop_nulls("user_id").drop("session_id", "timestamp")


def fill_user_ids(events: pl.DataFrame, session_timeout: float) -> pl.DataFrame:
    """Give each anonymous event the user who is logged in to its session, or else who next logs in to it."""
    is_first = (pl.col("time").diff() > session_timeout) | pl.col("session_id").ne_missing(pl.col("session_id").shift())
    return (
        events.sort("session_id", "time", maintain_order=True)
        .with_columns(session_number=is_first.fill_null(True).cum_sum())
        .with_columns(pl.col("user_id").forward_fill().backward_fill().over("session_number"))
        .drop("session_number")
    )


def select_feedback_rows(events: pl.DataFrame, event_types: EventTypes) -> pl.DataFrame:
    """Return the `events` that mean more or less than a plain view."""
    names = [name for name in events["event_type"].drop_nulls().unique() if event_types.get_meaning(name).is_feedback]
    return events.filter(pl.col("event_type").is_in(names) | pl.col("rating").is_not_null())


def select_withholding_rows(rows: pl.DataFrame, event_types: EventTypes) -> pl.DataFrame:
    """Return the `rows` that `add_withholding_entries` reads."""
    return pl.concat([select_feedback_rows(rows, event_types), rows.drop_nulls("reason")])


def add_withholding_entries(
    withheld_items: WithheldItems,
    rows: pl.DataFrame,
    event_types: EventTypes,
    rating_range: RatingRange,
    select_variants: VariantSelector,
    now: float,
) -> None:
    """Add the entries of `rows`, which are from `ActivitySpool.iter_frames`, except those that expired before `now`."""
    feedback = select_withholding_rows(rows, event_types)
    feedback = feedback.filter(pl.col("time") > now - max(withheld_items.durations.values()))
    rating = pl.when(pl.col("rating").is_between(*rating_range)).then("rating")
    columns = feedback.sort("time", maintain_order=True).select(
        "user_id", "item_id", "event_type", rating, "reason", "time"
    )
    for user_id, item_id, event_type, valid_rating, stored_reason, event_time in columns.iter_rows():
        for reason in (stored_reason,) if stored_reason else list_reasons(event_types, event_type, valid_rating):
            if event_time + withheld_items.durations[reason] > now:
                entry = WithholdingEntry(user_id, item_id, reason, event_time)
                withheld_items.add_entry(entry, event_time, select_variants)
    withheld_items.drain_changes()  # Nothing is written back.

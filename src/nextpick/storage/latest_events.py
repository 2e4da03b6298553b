"""Each user's latest events, which stand in for a worker's profiles in `Recommender` and in batch lists."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any

import polars as pl

from nextpick.config.event_types import EventTypes
from nextpick.sessions.session import MAX_PROFILE_EVENTS, MAX_SESSION_EVENTS, Interaction

_SCHEMA = pl.Schema(
    {"user_id": pl.String, "item_id": pl.String, "event_type": pl.String, "time": pl.Float64, "rating": pl.Float64}
)


class LatestEvents:
    """Holds a bounded number of events for each user, as columns in the order of `user_id` and time."""

    def __init__(self, event_types: EventTypes, based_on: str | None) -> None:
        self._get_meaning, self._events = event_types.get_meaning, pl.DataFrame(schema=_SCHEMA)
        self._max_count = MAX_PROFILE_EVENTS if based_on == "user" else MAX_SESSION_EVENTS

    def add_frames(self, frames: Iterable[pl.DataFrame]) -> None:
        """Add the events in `frames`, which are from `ActivitySpool.iter_frames`, except passive and repeated ones."""
        added = [events for rows in frames if (events := self._select_active_events(rows)).height]
        if added:
            self._events = (
                pl.concat([self._events, *added])
                .unique(keep="last", maintain_order=True)
                .sort("user_id", "time", maintain_order=True)
                .filter(pl.int_range(pl.len()).reverse().over("user_id") < self._max_count)
            )

    def delete_users(self, is_erased: Callable[[str], bool]) -> None:
        erased_ids = list(filter(is_erased, self._events["user_id"].unique()))
        self._events = self._events.filter(~pl.col("user_id").is_in(erased_ids))

    def find_profile(self, user_id: str) -> list[Interaction]:
        """Return the events of `user_id`, oldest first."""
        user_ids = self._events["user_id"]
        rows = self._events[user_ids.search_sorted(user_id, "left") : user_ids.search_sorted(user_id, "right")]
        return _build_profile(rows.iter_rows())

    def iter_profiles(self, user_ids: list[str]) -> Iterator[list[Interaction]]:
        """Yield `find_profile` for each of the distinct `user_ids`, in one pass."""
        users = pl.DataFrame({"user_id": user_ids}, {"user_id": pl.String})
        rows = users.join(self._events, "user_id", "left", maintain_order="left_right")
        return (_build_profile(user_rows) for _, user_rows in groupby(rows.iter_rows(), itemgetter(0)))

    def _select_active_events(self, rows: pl.DataFrame) -> pl.DataFrame:
        names = [
            name for name in rows["event_type"].drop_nulls().unique() if self._get_meaning(name).polarity != "passive"
        ]
        return rows.filter(pl.col("event_type").is_in(names)).select(_SCHEMA.names())


def _build_profile(rows: Iterable[tuple[Any, ...]]) -> list[Interaction]:
    """`rows` have the columns of _SCHEMA. One with no item stands for a user with no events."""
    return [
        Interaction(item_id, event_type, timestamp, rating=rating)
        for _, item_id, event_type, timestamp, rating in rows
        if item_id is not None
    ]

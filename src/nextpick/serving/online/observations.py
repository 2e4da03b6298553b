"""What the online counts take from an event. An observation holds no user id and no session id."""

from collections.abc import Callable, Sequence
from typing import Annotated
from zlib import crc32

import msgspec
from msgspec import Meta

from nextpick.records.events import EpochSeconds, Id
from nextpick.records.markets import read_market
from nextpick.serving.online.user_quota import UserQuota
from nextpick.sessions.session import Interaction
from nextpick.sessions.sessionizer import MAX_TRENDING_EVENTS, SessionUpdate
from nextpick.utils.token_bucket import TokenBucket

CONTEXT_LENGTH = 4  # the latest items of a session that are paired with its next item
MAX_VISITOR_TAG = 0xFFFF
# For each worker, in event time. A sample of heavier traffic gives the same ranking at a bounded cost.
MAX_OBSERVATIONS_PER_SECOND, MAX_OBSERVATION_BURST = 2000, 20_000
QUOTA_WINDOW_SIZE = 10_000  # events, of which one user has no more than one session can


class Observation(msgspec.Struct, array_like=True, gc=False):
    """One positive event. Workers exchange observations, so the field order is a wire format."""

    timestamp: EpochSeconds
    # The event's item, and then the items before it in its session, newest first.
    item_ids: Annotated[list[Id], Meta(min_length=1, max_length=1 + CONTEXT_LENGTH)]
    # A hash of the visitor together with the item. It recognises a repeat, and is too short to be unique.
    visitor_tag: Annotated[int, Meta(ge=1, le=MAX_VISITOR_TAG)]
    market: Id | None = None


def list_recent_item_ids(interactions: Sequence[Interaction], max_count: int) -> list[str]:
    """Return the item ids of the last `max_count` of `interactions`, newest first."""
    return [interaction.item_id for interaction in interactions[: -max_count - 1 : -1]]


class ObservationSampler:
    """Selects the events that count: positive ones, among the first of their session, and each item once in it."""

    def __init__(self, is_positive: Callable[[Interaction], bool]) -> None:
        self._is_positive = is_positive
        self._budget = TokenBucket(MAX_OBSERVATIONS_PER_SECOND, MAX_OBSERVATION_BURST)
        self._quota = UserQuota(MAX_TRENDING_EVENTS, QUOTA_WINDOW_SIZE)

    def sample_updates(self, updates: Sequence[SessionUpdate]) -> list[Observation]:
        counted = [update for update in updates if update.counts_as_trending]
        if not counted:
            return []
        timestamp, admit_event = counted[-1].event.timestamp, self._quota.admit_event
        self._quota.advance_time(timestamp)
        counted = [update for update in counted if admit_event(update.user_id)]
        observations, is_positive = [], self._is_positive
        for index in self._budget.sample_indices(len(counted), timestamp):
            update = counted[index]
            event = update.event
            earlier = update.session[:-1]
            if update.appended_after is None:  # the event may be late, and then it is not the session's last
                earlier = [each for each in update.session if each.timestamp <= event.timestamp]
                earlier = [each for each in earlier if each.item_id != event.item_id]
            if update.feedback:
                if not is_positive(update.interaction):
                    continue
                negative_item_ids = {each.item_id for each in update.feedback if not is_positive(each)}
                earlier = [each for each in earlier if each.item_id not in negative_item_ids]
            tag = 1 + crc32(f"{update.user_id or event.session_id}\0{event.item_id}".encode()) % MAX_VISITOR_TAG
            item_ids = [event.item_id, *list_recent_item_ids(earlier, CONTEXT_LENGTH)]
            observations.append(
                Observation(event.timestamp, item_ids, tag, event.context and read_market(event.context))
            )
        return observations

"""Summarizes each feed's releases and the latest entries of its rollout log."""

from collections.abc import Mapping
from functools import lru_cache
from itertools import islice

import msgspec

from nextpick.releases.rollouts import ReleaseState, ReleaseStatus, RolloutLog, RolloutState
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.threads import run_in_thread

MAX_RELEASES = 20  # for each feed; older active releases are added
MAX_LOG_ENTRIES = 30


class StateChange(msgspec.Struct):
    timestamp: float
    release_id: str
    state: ReleaseState
    reason: str


class RolloutSummary(msgspec.Struct):
    """Both lists are newest first, except that the live, canary and shadow releases precede the others."""

    releases: list[tuple[str, ReleaseStatus]]
    changes: list[StateChange]


class RolloutSummarizer:
    def __init__(self, store: ObjectStore, feed: str) -> None:
        self._log = RolloutLog(store, feed)
        self._read_entry = lru_cache(2 * MAX_LOG_ENTRIES)(lambda number: self._log.read_entry(number) or RolloutState())
        self._cached_state: RolloutState | None = None

    def read_summary(self) -> RolloutSummary:
        """Read the summary, blocking on the store."""
        state = self._log.read_state()
        if state != self._cached_state:  # an entry changes only if the store is restored, which changes the state too
            self._read_entry.cache_clear()
            self._cached_state = state
        active_ids = filter(None, (state.live, state.canary, state.shadow))
        release_ids = dict.fromkeys([*active_ids, *islice(reversed(state.releases), MAX_RELEASES)])
        releases = [(release_id, state.releases[release_id]) for release_id in release_ids]
        entry_numbers = range(state.entry_number, 0, -1)[:MAX_LOG_ENTRIES]
        return RolloutSummary(releases, [change for number in entry_numbers for change in self._list_changes(number)])

    def _list_changes(self, entry_number: int) -> list[StateChange]:
        previous_statuses, entry = self._read_entry(entry_number - 1).releases, self._read_entry(entry_number)
        return [
            StateChange(entry.timestamp, release_id, new.state, new.reason)
            for release_id, new in reversed(entry.releases.items())
            if not (old := previous_statuses.get(release_id)) or (old.state, old.reason) != (new.state, new.reason)
        ]


async def read_rollout_summaries(summarizers: Mapping[str, RolloutSummarizer]) -> dict[str, RolloutSummary]:
    return await run_in_thread(lambda: {feed: summarizer.read_summary() for feed, summarizer in summarizers.items()})

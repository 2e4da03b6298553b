"""A feed's rollout log: which releases are live, canary and shadow. `field(name=...)` is the stored JSON key."""

import logging
import time
from collections.abc import Callable
from copy import deepcopy
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from nextpick.errors import NextpickError
from nextpick.releases.artifacts import get_release_directory, get_releases_directory
from nextpick.storage.commit_log import CommitLog
from nextpick.storage.object_names import is_abandoned
from nextpick.storage.object_store import ObjectStore, StoreError

log = logging.getLogger(__name__)

ROLLOUT_FORMAT = 1

ReleaseState = Literal["live", "shadow", "canary", "stored", "rejected", "rolled_back"]


class TrainingAttempt(Struct):
    """One candidate of a training round, and the gate's result for it."""

    initialization: Literal["warm", "scratch"] = field(name="start")
    passed: bool
    reason: str
    metrics: dict[str, float]


class ReleaseStatus(Struct):
    state: ReleaseState
    reason: str
    metrics: dict[str, float] = {}
    attempts: list[TrainingAttempt] = []  # in training order


class CanaryConfig(Struct):
    number: int  # Sessions store it with their assignment, so that each keeps its variant for the whole canary.
    percent: int
    start_time: float = field(name="began")
    deadline: float | None = None  # the latest time at which the trainer promotes it; None if an operator started it


class RolloutState(Struct, kw_only=True):
    """One log entry, which holds the feed's whole state."""

    format: int = ROLLOUT_FORMAT
    entry_number: int = field(default=0, name="number")
    timestamp: float = field(default=0, name="at")
    releases: dict[str, ReleaseStatus] = {}  # by id, oldest first
    previous_live_ids: list[str] = field(default_factory=list, name="earlier")  # The last is the rollback target.
    canary_config: CanaryConfig | None = field(default=None, name="trial")
    is_paused: bool = field(default=False, name="held")  # from an operator's rollback until the next promotion
    last_trained_entry: int = field(default=0, name="trained_through")  # the last history entry that a round has read
    last_trained_params: str = ""  # the feed's `params` when it was last trained, as JSON; empty if it had none

    @property
    def live(self) -> str | None:
        return self.find_release("live")

    @property
    def canary(self) -> str | None:
        return self.find_release("canary")

    @property
    def shadow(self) -> str | None:
        return self.find_release("shadow")

    def find_release(self, state: ReleaseState) -> str | None:
        return next((release_id for release_id, status in self.releases.items() if status.state == state), None)

    def promote_release(self, release_id: str, reason: str) -> None:
        self._check_deployable(release_id)
        self.is_paused = False
        if self.live == release_id:
            return
        previous_ids = *self.previous_live_ids, self.live
        self.previous_live_ids = [other_id for other_id in previous_ids if other_id and other_id != release_id]
        self._replace_release("live", release_id, reason)
        if canary_id := self.canary:
            self.set_release_state(canary_id, "stored", f"its canary ended when {release_id} went live")

    def start_shadow(self, release_id: str) -> None:
        self._check_comparable_to_live(release_id)
        self._replace_release("shadow", release_id, "scored on a sample of sessions, never shown")

    def stop_shadow(self, release_id: str) -> None:
        if self.shadow != release_id:
            raise NextpickError(f"Release {release_id} is not the shadow.")
        self.set_release_state(release_id, "stored", "taken out of shadow by an operator")

    def start_canary(self, release_id: str, percent: int, deadline: float | None = None) -> None:
        """Start a canary, or change `percent` and `deadline` if `release_id` is already the canary."""
        self._check_comparable_to_live(release_id)
        running_config = self.canary_config if self.canary == release_id else None
        self._replace_release("canary", release_id, f"answers {percent}% of new sessions")
        self.canary_config = running_config or CanaryConfig(self.entry_number, percent, self.timestamp)
        self.canary_config.percent, self.canary_config.deadline = percent, deadline

    def roll_back(self) -> None:
        """Roll back the canary if there is one, or else the live release, and pause automatic rollouts."""
        release_id = self.canary or self.live
        if not release_id or not (self.canary or self.previous_live_ids):
            raise NextpickError("Nothing to roll back to: no earlier release of this feed has been live.")
        if not self.canary:
            self.set_release_state(self.previous_live_ids.pop(), "live", f"restored by the rollback of {release_id}")
        self.set_release_state(release_id, "rolled_back", "rolled back by an operator")
        self.is_paused = True

    def set_release_state(self, release_id: str, state: ReleaseState, reason: str) -> None:
        self.releases[release_id].state, self.releases[release_id].reason = state, reason
        if not self.canary:
            self.canary_config = None

    def prune_releases(self, keep_count: int) -> None:
        """Remove all but the newest `keep_count` idle releases. Rejected ones have no files and count separately."""
        active_ids = {self.live, self.canary, self.shadow, *self.previous_live_ids[-1:]}
        for is_rejected in True, False:
            idle_ids = [
                release_id
                for release_id, status in self.releases.items()
                if release_id not in active_ids and (status.state == "rejected") == is_rejected
            ]
            # The newest release is kept even if `keep_count` is 0, since an operator may be about to promote it.
            for release_id in idle_ids[: max(0, len(idle_ids) - keep_count)]:
                if release_id != next(reversed(self.releases)):
                    del self.releases[release_id]
        self.previous_live_ids = [release_id for release_id in self.previous_live_ids if release_id in self.releases]

    def _replace_release(self, state: ReleaseState, release_id: str, reason: str) -> None:
        if replaced_id := self.find_release(state):
            self.set_release_state(replaced_id, "stored", f"replaced as {state} by {release_id}")
        self.set_release_state(release_id, state, reason)

    def _check_deployable(self, release_id: str) -> None:
        if release_id not in self.releases:
            raise NextpickError(f"There is no release {release_id}. See `nextpick releases list`.")
        if (status := self.releases[release_id]).state == "rejected":
            raise NextpickError(f"Release {release_id} was rejected: {status.reason}")

    def _check_comparable_to_live(self, release_id: str) -> None:
        self._check_deployable(release_id)
        if self.live in (None, release_id):
            raise NextpickError(f"Release {release_id} can be a canary or shadow only while another release is live.")


class RolloutLog:
    def __init__(self, store: ObjectStore, feed: str) -> None:
        self.store, self.feed = store, feed
        self._log = CommitLog(store, f"feeds/{feed}/log", RolloutState, ROLLOUT_FORMAT)
        self._last_number: int | None = None  # None until the log has been read.

    def read_state(self) -> RolloutState:
        """Return the last entry. This costs two small reads while the log is unchanged."""
        known_number = self._log.get_last_number() if self._last_number is None else self._last_number
        # A restore can replace or delete the known entry, so it is read again.
        state = self._log.read_entry(known_number) if known_number else RolloutState()
        if state is None:
            state = self._read_restored_entry(known_number)
        *_, state = state, *self._log.read_entries_after(state.entry_number)
        self._last_number = state.entry_number
        return state

    def read_entry(self, entry_number: int) -> RolloutState | None:
        return self._log.read_entry(entry_number)

    def update_state(self, update: Callable[[RolloutState], object]) -> RolloutState:
        """Apply `update` to a copy of the last entry and append the result. It is retried after a write conflict."""
        while True:
            previous = self.read_state()
            state = replace(deepcopy(previous), entry_number=previous.entry_number + 1, timestamp=time.time())
            update(state)
            if replace(state, entry_number=previous.entry_number, timestamp=previous.timestamp) == previous:
                return previous
            if self._log.append_entry(state.entry_number, state):
                self._delete_pruned_releases(previous, state)
                return state

    def _read_restored_entry(self, missing_number: int) -> RolloutState:
        """Return the last entry of a log that has lost entry `missing_number`.

        A log with no entries raises `StoreError`: it is indistinguishable from an unmounted store, and following it
        would take the live release out of service.
        """
        last_number = self._log.get_last_number()
        if (entry := self._log.read_entry(last_number)) is None:
            raise StoreError(f"Entry {missing_number} of the rollout log of feed {self.feed} is gone from the store.")
        log.warning(
            "The rollout log of feed %s went back from entry %d to entry %d; following the restored log.",
            *(self.feed, missing_number, last_number),
        )
        return entry

    def _delete_pruned_releases(self, previous: RolloutState, state: RolloutState) -> None:
        if pruned_ids := previous.releases.keys() - state.releases.keys():
            for release_id in self.store.list_directory(get_releases_directory(self.feed)):
                if release_id in pruned_ids or (release_id not in state.releases and is_abandoned(release_id)):
                    self.store.delete_path(get_release_directory(self.feed, release_id))

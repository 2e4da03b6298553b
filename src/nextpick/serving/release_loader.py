"""Loads the releases that a feed's rollout log names."""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nextpick.config.settings import Settings
from nextpick.releases.artifacts import load_release
from nextpick.releases.rollouts import CanaryConfig, RolloutLog
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.runtime import Backend
from nextpick.storage.erasures import ErasureLog

log = logging.getLogger(__name__)

RETRY_STEP_SECONDS, MAX_RETRY_SECONDS = 2, 30


@dataclass(frozen=True)
class ActiveReleases:
    live: LoadedRelease | None = None
    canary: LoadedRelease | None = None
    shadow: LoadedRelease | None = None
    canary_config: CanaryConfig | None = None
    failed_ids: Mapping[str, str] = field(default_factory=dict, compare=False)  # by role; they could not be loaded


class _LoadFailure(NamedTuple):
    retry_time: float = 0
    attempt_count: int = 0


class ReleaseLoader:
    """It blocks on the store, so a worker calls it from a thread and installs the result between batches."""

    def __init__(
        self,
        rollout_log: RolloutLog,
        settings: Settings,
        backend: Backend,
        erasures: ErasureLog | None,
        on_failure: Callable[[], None],
    ) -> None:
        self._rollout_log, self._settings, self._backend = rollout_log, settings, backend
        self._erasures, self._on_failure = erasures, on_failure
        self._failures: dict[str, _LoadFailure] = {}
        self._active = ActiveReleases()

    def load_active_releases(self) -> ActiveReleases:
        """Return what should serve now. If the live release cannot be loaded, the previous one keeps serving."""
        state = self._rollout_log.read_state()
        release_ids = {"live": state.live, "canary": state.canary, "shadow": state.shadow}
        releases = {role: self._load_release(release_id) for role, release_id in release_ids.items()}
        failed_ids = {role: release_id for role, release_id in release_ids.items() if release_id and not releases[role]}
        live, canary, shadow = releases.values()
        if state.live and not live:
            live = self._active.live or self._load_release(next(reversed(state.previous_live_ids), None))
            canary = None  # it would be compared with the wrong release
        self._active = ActiveReleases(live, canary, shadow, state.canary_config if canary else None, failed_ids)
        return self._active

    def _load_release(self, release_id: str | None) -> LoadedRelease | None:
        for release in self._active.live, self._active.canary, self._active.shadow:
            if release and release.id == release_id:
                return release
        retry_time, attempt_count = self._failures.get(release_id or "", _LoadFailure())
        if release_id is None or time.monotonic() < retry_time:
            return None
        try:
            stored = load_release(self._rollout_log.store, self._rollout_log.feed, release_id)
            release = LoadedRelease(stored, self._settings, self._backend, self._erasures)
            # Warm up before the swap, so that a corrupt release leaves the previous one serving.
            release.warm_up()
        except Exception as error:  # no fault of a release may stop the worker
            log.error("Cannot load release %s: %s", release_id, error)
            delay = min(RETRY_STEP_SECONDS * (attempt_count + 1), MAX_RETRY_SECONDS)
            self._failures[release_id] = _LoadFailure(time.monotonic() + delay, attempt_count + 1)
            self._on_failure()
            return None
        self._failures.pop(release_id, None)
        return release

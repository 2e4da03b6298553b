"""Keeps the erasure log and each feed's releases up to date with the store."""

import ctypes
import logging
from collections.abc import Coroutine, Iterable, Mapping
from functools import partial
from typing import Any

from nextpick.config.settings import Settings
from nextpick.releases.rollouts import RolloutLog
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.release_loader import ActiveReleases, ReleaseLoader
from nextpick.serving.runtime import Backend
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.tasks.store_poller import StorePoller
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)


class StoreFollower:
    def __init__(
        self,
        settings: Settings,
        store: ObjectStore,
        erasures: ErasureLog,
        routers: Iterable[FeedRouter],
        backend: Backend,
        metrics: WorkerMetrics,
    ) -> None:
        self._erasures, self._metrics = erasures, metrics
        on_failure = metrics.release_load_failures.inc
        self._loaders = {
            router: ReleaseLoader(RolloutLog(store, router.name), settings, backend, erasures, on_failure)
            for router in routers
        }
        self._failed_ids_by_feed: dict[str, Mapping[str, str]] = {}
        feed_callbacks = [partial(self._refresh_releases, router) for router in self._loaders]
        self._poller = StorePoller(store, self._refresh_erasures, feed_callbacks, metrics.store_failures.inc)

    def is_up_to_date(self) -> bool:
        return not self._poller.has_failures and not any(self._failed_ids_by_feed.values())

    def get_failed_releases(self, feed: str) -> Mapping[str, str]:
        """Return, by role, the ids of the releases that the rollout log of `feed` names and that failed to load."""
        return self._failed_ids_by_feed.get(feed, {})

    def get_change_count(self) -> int:
        """Return a number that increases whenever a log of the store may have changed."""
        return self._poller.change_count

    def load_initial_state(self) -> None:
        """Read the erasures and install each feed's releases, blocking the event loop."""
        self._erasures.refresh()
        for router, loader in self._loaders.items():
            self._install_releases(router, loader.load_active_releases())

    def create_coroutines(self) -> list[Coroutine[Any, Any, None]]:
        return self._poller.create_coroutines()

    async def _refresh_erasures(self) -> bool:
        await run_in_thread(self._erasures.refresh)
        return True

    async def _refresh_releases(self, router: FeedRouter) -> bool:
        """Install the releases that the feed's rollout log names. Return False while one of them fails to load."""
        if self._install_releases(router, await run_in_thread(self._loaders[router].load_active_releases)):
            await run_in_thread(_trim_heap)
        return not self.get_failed_releases(router.name)

    def _install_releases(self, router: FeedRouter, releases: ActiveReleases) -> bool:
        """Return whether `releases` differ from those that were serving. A failure to load is no difference."""
        previous, metrics = router.releases, self._metrics
        self._failed_ids_by_feed[router.name] = releases.failed_ids
        if releases == previous:
            return False
        router.install_releases(releases)
        metrics.release_swaps.inc()
        previous_roles, roles = _list_roles(previous), _list_roles(releases)
        for role, release_id in previous_roles - roles:
            metrics.remove_release(router.name, role, release_id)
        for role, release_id in roles - previous_roles:
            metrics.add_release(router.name, role, release_id)
            log.info("Feed %s has the %s release %s", router.name, role, release_id)
        metrics.remove_unloaded_series()
        return True


def _list_roles(releases: ActiveReleases) -> set[tuple[str, str]]:
    """Return the role and the id of each loaded release."""
    by_role = {"live": releases.live, "canary": releases.canary, "shadow": releases.shadow}
    return {(role, release.id) for role, release in by_role.items() if release}


def _trim_heap() -> None:
    """Return free memory to the system. glibc keeps what each swap of releases frees, and that accumulates."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)

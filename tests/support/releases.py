"""Puts trained releases into a store, as the trainer would."""

from nextpick.releases.artifacts import Release, save_release
from nextpick.releases.rollouts import ReleaseStatus, RolloutLog
from nextpick.storage.object_store import ObjectStore


def save_releases(store_url: object, *releases: Release) -> RolloutLog:
    """Store `releases`, which are all of one feed. If the feed has no live release, the first becomes live."""
    first = releases[0].manifest
    rollout_log = RolloutLog(ObjectStore(str(store_url)), first.feed)
    for release in releases:
        save_release(rollout_log.store, release)
        statuses = {release.manifest.id: ReleaseStatus("stored", "")}
        rollout_log.update_state(lambda state, statuses=statuses: state.releases.update(statuses))
    if not rollout_log.read_state().live:
        promote_release(rollout_log, first.id, "first")
    return rollout_log


def promote_release(rollout_log: RolloutLog, release_id: str, reason: str) -> None:
    rollout_log.update_state(lambda state: state.promote_release(release_id, reason))

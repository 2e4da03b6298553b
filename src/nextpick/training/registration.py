"""Records the outcome of training in the rollout log, and decides the initial state of a new release."""

from collections.abc import Callable
from typing import NamedTuple

from nextpick.config.settings import Settings
from nextpick.releases.artifacts import Release, save_release
from nextpick.releases.rollouts import ReleaseStatus, RolloutLog, RolloutState, TrainingAttempt
from nextpick.storage.object_names import generate_name
from nextpick.training.job import TrainingJob
from nextpick.training.params import serialize_params
from nextpick.training.results import RoundResult, convert_status

RolloutPolicy = Callable[[RolloutState, str], None]  # sets the state of the release with the given id


class TrainingOutcome(NamedTuple):
    release: Release | None  # None if no attempt passed
    attempts: list[TrainingAttempt]


def register_outcome(
    job: TrainingJob, rollout_log: RolloutLog, outcome: TrainingOutcome, policy: RolloutPolicy, history_entry: int = 0
) -> RoundResult:
    """Save the release's files, then append one log entry that both adds the release and applies `policy`."""
    release, last_attempt = outcome.release, outcome.attempts[-1]
    release_id = release.manifest.id if release else generate_name()
    if release:
        save_release(rollout_log.store, release)

    def add_release(state: RolloutState) -> None:
        status = ReleaseStatus("rejected", last_attempt.reason, dict(last_attempt.metrics), outcome.attempts)
        state.releases[release_id] = status
        if release:
            status.state = "stored"
            policy(state, release_id)
            status.reason += f"; {last_attempt.reason}" if last_attempt.reason else ""
        state.last_trained_entry = max(state.last_trained_entry, history_entry)
        state.last_trained_params = serialize_params(job.feed.params)
        state.prune_releases(job.settings.keep_releases)

    return convert_status(job.feed_name, release_id, rollout_log.update_state(add_release).releases[release_id])


def promote_if_first(state: RolloutState, release_id: str) -> None:
    """Apply the `RolloutPolicy` for a release that was trained on a file."""
    if state.live:
        state.set_release_state(release_id, "stored", "trained on a file; see `nextpick releases promote`")
    else:
        state.promote_release(release_id, "the first release")


def start_rollout(
    job: TrainingJob,
    initial_state: RolloutState,
    state: RolloutState,
    release_id: str,
    *,
    has_baseline: bool,
    live_omits_users: bool,
    skips_canary: bool = False,
) -> None:
    """Apply the `RolloutPolicy` for a round that began at `initial_state`.

    `has_baseline` is whether the gate had a live release. `live_omits_users` describes the live release.
    """
    settings = job.settings
    if conflict := _find_rollout_conflict(initial_state, state, settings):
        state.set_release_state(release_id, "stored", f"passed the gate, but {conflict}")
    elif live_omits_users:
        state.promote_release(release_id, "replaces a release that was stored without user rows")
    elif not has_baseline:
        state.promote_release(release_id, "replaces a corrupt release" if state.live else "the first release")
    elif skips_canary or settings.rollout == "direct" or job.feed_name not in settings.get_served_feeds():
        state.promote_release(release_id, "passed the gate")
    else:
        state.start_canary(release_id, settings.canary_percent, state.timestamp + settings.canary_time)


def _find_rollout_conflict(initial_state: RolloutState, state: RolloutState, settings: Settings) -> str | None:
    """Return why a candidate that was evaluated at `initial_state` must not be rolled out at `state`."""
    if state.live != initial_state.live:
        return "the live release changed during training"
    if state.is_paused:
        return "rollouts are paused after a rollback, until a release is promoted"
    if state.canary:
        return f"{state.canary} is in canary"
    if state.live and settings.rollout == "manual":
        return "rollout is set to manual"
    return None

"""One training round of one feed: from events, through the gate, to an entry in the rollout log."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Concatenate

from msgspec.structs import replace

from nextpick.config.feeds import SIMILARITY_MODEL
from nextpick.config.model_specs import get_model_spec, reads_users
from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.event_labels import build_event_labels
from nextpick.data.item_groups import merge_chunk_variants, select_representatives
from nextpick.data.session_chunks import sessionize_chunks
from nextpick.data.splits import ValidationSplit, split_for_validation
from nextpick.errors import NextpickError, ReleaseRejected
from nextpick.releases.artifacts import Release, load_manifest, load_release
from nextpick.releases.manifest import Manifest
from nextpick.releases.rollouts import RolloutLog, RolloutState, TrainingAttempt
from nextpick.storage.history import History
from nextpick.storage.object_names import get_age_seconds
from nextpick.storage.object_store import CorruptDataError
from nextpick.training.candidate import fit_components, split_without_gate
from nextpick.training.gate import Gate, check_validation_error, split_by_time
from nextpick.training.item_groups import iter_session_counts, restore_withdrawn_groups
from nextpick.training.job import TrainingJob
from nextpick.training.params import serialize_params
from nextpick.training.registration import TrainingOutcome, promote_if_first, register_outcome, start_rollout
from nextpick.training.results import RoundResult, Skipped, convert_error
from nextpick.training.session_selection import select_training_sessions

log = logging.getLogger(__name__)

type Round[**Parameters] = Callable[Concatenate[TrainingJob, Parameters], RoundResult]


def _convert_errors[**Parameters](run_round: Round[Parameters]) -> Round[Parameters]:
    @wraps(run_round)
    def run_guarded_round(job: TrainingJob, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> RoundResult:
        try:
            return run_round(job, *args, **kwargs)
        except Exception as error:
            return convert_error(job.feed_name, error)

    return run_guarded_round


@_convert_errors
def run_training_round(job: TrainingJob, rollout_log: RolloutLog, history: History) -> RoundResult:
    """Train on `history`, evaluate the candidate against the live release, and start its rollout if it passes."""
    settings, state, newest_entry = job.settings, rollout_log.read_state(), history.state.newest_entry
    live_omits_users = _omits_required_user_rows(job, rollout_log, state)
    has_new_params = _has_new_params(job, rollout_log, state)
    if reason := _find_skip_reason(state, newest_entry, live_omits_users, has_new_params):
        return Skipped(job.feed_name, reason)
    sessions = select_training_sessions(job, sessionize_chunks(history.spill_events(settings.train_window), settings))
    live = None if live_omits_users else _load_live_release(rollout_log, state)
    job = restore_withdrawn_groups(job, live)
    representatives = select_representatives(sessions, job.side_features.items, iter_session_counts(live))
    sessions = merge_chunk_variants(sessions, representatives)
    is_positive = build_event_labels(sessions, settings).is_positive
    split, baseline = split_by_time(sessions, live, settings.gate_sessions, is_positive), live
    if live and (session_count := split.validation["session"].n_unique()) < settings.gate_sessions:
        if not has_new_params:
            unit = "orders of two or more items" if job.feed.based_on == "cart" else "sessions of two or more events"
            reason = f"{session_count} {unit} have begun since the live release's data ends"
            return Skipped(job.feed_name, f"{reason}; the gate needs {settings.gate_sessions} (gate_sessions)")
        split = split_for_validation(sessions, is_positive)
        baseline = _retrain_live_release(job, split, live.manifest)
    is_enforced = split.validation["session"].n_unique() >= settings.gate_sessions
    # Neither the gate nor a canary can compare similarity with next-item accuracy.
    changes_objective = bool(live and job.feed.ranks_by_similarity and SIMILARITY_MODEL not in live.manifest.models)
    gate = Gate(split, None if changes_objective else baseline, job.feed, settings, is_enforced)
    outcome = _train_release(job, split, gate, _select_parents(job, live))
    rollout_policy = partial(
        start_rollout,
        job,
        state,
        has_baseline=live is not None,
        live_omits_users=live_omits_users,
        skips_canary=changes_objective,
    )
    return register_outcome(job, rollout_log, outcome, rollout_policy, newest_entry)


def _train_release(
    job: TrainingJob, split: ValidationSplit, gate: Gate, parents: list[Release | None]
) -> TrainingOutcome:
    """Train a candidate from each of `parents` in turn, until one passes. None stands for training from scratch."""
    attempts = []
    for parent in parents:
        initialization = parent.manifest.id if parent else "scratch"
        log.info("Training %s on %d events, from %s", job.feed_name, split.sessions.height, initialization)
        attempts.append(attempt := TrainingAttempt("warm" if parent else "scratch", False, "", {}))
        try:
            candidate, evaluation_release, attempt.reason = fit_components(job, split, parent)
            if evaluation_release:
                verdict = gate.evaluate_candidate(evaluation_release)
                attempt.metrics = verdict.metrics
                verdict.raise_on_failure()
            del evaluation_release  # This frees its item embeddings before the next export.
            release = candidate.finalize_release()
            attempt.metrics = release.manifest.metrics = release.manifest.metrics | attempt.metrics
            check_validation_error(attempt.metrics)
            attempt.passed = True
            return TrainingOutcome(release, attempts)
        except Exception as error:
            # After any error in a warm start, training from scratch may still succeed.
            if not parent and not isinstance(error, ReleaseRejected):
                raise
            attempt.reason = str(error)
            log.warning("The candidate did not pass: %s", error)
    return TrainingOutcome(None, attempts)


@_convert_errors
def train_on_events(job: TrainingJob, rollout_log: RolloutLog, events: ChunkedFrame) -> RoundResult:
    """Train from scratch on `events` alone. The release goes live only if the feed has no live release."""
    split = split_without_gate(job, sessionize_chunks(events, job.settings))
    gate = Gate(split, None, job.feed, job.settings, is_enforced=False)
    return register_outcome(job, rollout_log, _train_release(job, split, gate, [None]), promote_if_first)


def _find_skip_reason(
    state: RolloutState, newest_entry: int, live_omits_users: bool, has_new_params: bool
) -> str | None:
    if not newest_entry:
        return "the history is empty; send events to Kafka or use `nextpick import`"
    # A live release without user rows is replaced even with no new events, but only one attempt is made.
    replaces_live = live_omits_users and state.live == list(state.releases)[-1]
    if newest_entry <= state.last_trained_entry and not (replaces_live or has_new_params):
        return "no new events"
    if state.canary_config and state.canary_config.deadline:
        return f"release {state.canary} is still in canary"
    return None


def _has_new_params(job: TrainingJob, rollout_log: RolloutLog, state: RolloutState) -> bool:
    """Return whether the feed's params differ from those of its last round and from those of its live release."""
    if serialize_params(job.feed.params) == state.last_trained_params:
        return False
    if state.live:
        with suppress(CorruptDataError):  # `_load_live_release` reports it.
            return load_manifest(rollout_log.store, rollout_log.feed, state.live).params != job.feed.params
    return True


def _retrain_live_release(job: TrainingJob, split: ValidationSplit, manifest: Manifest) -> Release | None:
    """Train the live models with the live params, because the live release has seen the validation set of `split`."""
    log.info("Training %s with the params of release %s, to compare the new params with", job.feed_name, manifest.id)
    feed = replace(job.feed, params=manifest.params)
    if sorted(manifest.models) != sorted(feed.models):
        feed = replace(feed, models=tuple(manifest.models), combine=manifest.combine, weights=())
    try:
        return fit_components(replace(job, feed=feed), split, None).evaluation_release
    except NextpickError as error:
        log.warning("The new params are compared with popularity alone, since the old ones failed: %s", error)
        return None


def _select_parents(job: TrainingJob, live: Release | None) -> list[Release | None]:
    """Return the releases to initialize from, in order of preference. None stands for training from scratch."""
    if not live:
        return [None]
    manifest = live.manifest
    if manifest.params != job.feed.select_params(manifest.models):
        return [None]  # Its weights may have other shapes, or another meaning.
    shared_components = {tuple(component.models) for component in manifest.components} & {*job.feed.get_components()}
    if not any(get_model_spec(model_names[0]).is_recurrent for model_names in shared_components):
        return [None]
    has_users = manifest.user_key_id or reads_users(manifest.models)
    if has_users and manifest.data.erasure_count < job.erasure_count:
        return [None]  # Its vocabulary and user embeddings would carry an erased user into the new release.
    # A warm start never drops an item, and keeps what the weights learned from erased users.
    is_stale = get_age_seconds(manifest.root_id or manifest.id) > job.settings.scratch_every
    return [None, live] if is_stale else [live, None]


def _omits_required_user_rows(job: TrainingJob, rollout_log: RolloutLog, state: RolloutState) -> bool:
    """Return whether the feed is served, but its live release was stored without user rows while it was not."""
    if state.live and not job.omits_user_rows:
        with suppress(CorruptDataError):  # `_load_live_release` reports it.
            return load_manifest(rollout_log.store, rollout_log.feed, state.live).omits_user_rows
    return False


def _load_live_release(rollout_log: RolloutLog, state: RolloutState) -> Release | None:
    try:
        return load_release(rollout_log.store, rollout_log.feed, state.live) if state.live else None
    except CorruptDataError as error:
        log.error("%s Training its replacement from scratch.", error)
        return None

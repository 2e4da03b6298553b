"""Training rounds after a change of `params`."""

import pytest

from nextpick.config.feeds import Feed
from nextpick.releases import artifacts
from nextpick.releases.artifacts import load_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.training.results import Rejected, Released, Skipped
from nextpick.training.round import run_training_round
from tests.support.event_history import open_history
from tests.support.releases import save_releases
from tests.support.synthetic_events import START_TIME, generate_ring_events, generate_taste_events, make_training_job


def run_round(directory, feed):
    history = open_history(directory)
    job = make_training_job(feeds={"next": feed}, rollout="direct", gate_sessions=30)
    return run_training_round(job, RolloutLog(history.store, "next"), history)


def run_als_round(directory, embedding_dim):
    return run_round(directory, Feed(("als",), params={"als": {"embedding_dim": embedding_dim}}))


def load_result(directory, result):
    return load_release(open_history(directory).store, "next", result.release_id)


@pytest.fixture
def store(tmp_path):
    """A store whose live release has seen every event."""
    open_history(tmp_path).commit_events(generate_taste_events())
    assert type(run_als_round(tmp_path, 6)) is Released
    return tmp_path


def test_unchanged_params_start_no_round(store):
    assert run_als_round(store, 6) == Skipped("next", "no new events")


def test_changed_params_give_a_release_without_new_events(store):
    release = load_result(store, run_als_round(store, 7))
    assert release.manifest.params == {"als": {"embedding_dim": 7}}
    assert release.files.read_array(f"als/{artifacts.ITEM_EMBEDDINGS}").shape[1] == 7


def test_worse_params_are_rejected_once(store):
    result = run_round(store, feed := Feed(("als",), params={"als": {"embedding_dim": 6, "l2_weight": 1e9}}))
    assert type(result) is Rejected
    assert "worse than the live release" in result.status.reason
    assert run_round(store, feed) == run_als_round(store, 6) == Skipped("next", "no new events")


def test_changed_params_do_not_start_warm(tmp_path, ascending_release):
    save_releases(tmp_path, ascending_release)
    events = generate_ring_events(-1, has_timestamps=True, start_time=START_TIME + 100_000)
    open_history(tmp_path).commit_events(events)
    result = run_round(tmp_path, Feed(params={"carnn": {"rank": 4, "max_epochs": 1, "min_steps_per_epoch": 25}}))
    assert [attempt.initialization for attempt in result.status.attempts] == ["scratch"]
    assert load_result(tmp_path, result).manifest.parent_id is None

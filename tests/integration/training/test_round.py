"""Training rounds on a history, with no Kafka."""

import time

import numpy as np
import pytest
import torch

from nextpick.config.feeds import Feed
from nextpick.config.model_specs import MODEL_SPECS
from nextpick.config.settings import Settings
from nextpick.data.sequences import sessionize
from nextpick.data.session_chunks import spill_events
from nextpick.data.splits import split_for_validation
from nextpick.models.sequential.network import SequenceNetwork
from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import load_release, save_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.history import History
from nextpick.storage.history_deletion import expire_events
from nextpick.storage.object_store import ObjectStore
from nextpick.training import registration
from nextpick.training.candidate import Candidate
from nextpick.training.feed_groups import train_feeds
from nextpick.training.results import Failed, Rejected, Released, Skipped
from nextpick.training.round import run_training_round, train_on_events
from nextpick.training.weight_files import decode_weights
from tests.support.releases import save_releases
from tests.support.serving import recommend_from_scratch
from tests.support.synthetic_events import (
    START_TIME,
    build_event_frame,
    generate_ring_events,
    ignore_progress,
    make_interaction,
    make_training_job,
    train_release,
)

NEW_EVENTS_TIME = START_TIME + 100_000  # after the data of `ascending_release`


class TrainingHarness:
    """A store with a live release of the feed `next`, and an empty history."""

    def __init__(self, directory, live_release):
        self.rollout_log = save_releases(directory, live_release)
        self.history = History(ObjectStore(str(directory)))

    def add_events(self, step=1, start_time=NEW_EVENTS_TIME, **options):
        options |= {"has_timestamps": True, "start_time": start_time, "session_prefix": f"{start_time}-"}
        self.history.commit_events(generate_ring_events(step, **options))

    def run_round(self, **job_options):
        return run_training_round(make_training_job(**job_options), self.rollout_log, self.history)

    def load_release(self, result):
        return load_release(self.rollout_log.store, "next", result.release_id)


@pytest.fixture
def harness(tmp_path, ascending_release):
    return TrainingHarness(tmp_path, ascending_release)


@pytest.fixture(scope="module")
def warm_round(tmp_path_factory, ascending_release):
    """Return a harness and the result of its round, on new items of which two are only in the newest sessions."""
    harness = TrainingHarness(tmp_path_factory.mktemp("store"), ascending_release)
    harness.add_events(item_count=80)
    newest_rows = [
        {"session_id": f"last{index}", "item_id": item_id, "timestamp": NEW_EVENTS_TIME + 5000 + index}
        for index in range(20)
        for item_id in ("launched", "its case")
    ]
    harness.history.commit_events(build_event_frame(newest_rows))
    return harness, harness.run_round()


@pytest.fixture
def nan_carnn(monkeypatch):
    encoder_class = MODEL_SPECS["carnn"].load_class()
    initialize = encoder_class.__init__

    def initialize_with_nan(encoder, *arguments):
        initialize(encoder, *arguments)
        torch.nn.init.constant_(encoder.output.bias, torch.nan)

    monkeypatch.setattr(encoder_class, "__init__", initialize_with_nan)


def test_round_starts_warm_from_the_live_release(warm_round, ascending_release):
    harness, result = warm_round
    manifest = harness.load_release(result).manifest
    assert manifest.parent_id == manifest.root_id == ascending_release.manifest.id


def test_warm_start_learns_new_items_from_spilled_data(harness, monkeypatch):
    monkeypatch.setattr("nextpick.data.chunked_frames.CHUNK_ROW_COUNT", 300)
    monkeypatch.setattr("nextpick.models.sequential.shards.SHARD_EVENT_COUNT", 500)
    monkeypatch.setattr("nextpick.models.spilling.MIN_SPILLED_BYTES", 1)
    harness.add_events(item_count=80)
    [attempt] = harness.run_round().status.attempts
    assert attempt.passed and attempt.metrics["mrr@20"] > 0.9 > attempt.metrics["live_mrr@20"]


def test_better_candidate_starts_a_canary(warm_round):
    _, result = warm_round
    metrics = result.status.metrics
    assert (type(result), result.status.state) == (Released, "canary")
    assert metrics["mrr@20"] > metrics["live_mrr@20"] > metrics["popular_mrr@20"]


def test_warm_start_learns_new_items(warm_round):
    harness, result = warm_round
    items = recommend_from_scratch(harness.load_release(result), [make_interaction("item-70", NEW_EVENTS_TIME)])
    assert items[0] == "item-71"


def test_held_out_sessions_are_learned_only_after_the_gate(warm_round):
    harness, result = warm_round
    release = harness.load_release(result)
    assert result.status.metrics["mrr@20"] < 0.99
    assert release.manifest.data.end_time == NEW_EVENTS_TIME + 5019
    assert "its case" in recommend_from_scratch(release, [make_interaction("launched", NEW_EVENTS_TIME)])[:3]


def test_round_without_new_events_is_skipped(warm_round):
    harness, _ = warm_round
    assert harness.run_round() == Skipped("next", "no new events")


def test_round_on_an_empty_history_is_skipped(harness):
    result = harness.run_round()
    assert isinstance(result, Skipped)
    assert "history is empty" in result.reason


def test_round_with_too_few_new_sessions_is_skipped(harness):
    harness.add_events(start_time=START_TIME - 100_000)
    harness.add_events(session_count=30)
    result = harness.run_round()
    assert isinstance(result, Skipped)
    assert result.reason.startswith("30 sessions")


def test_warm_start_inherits_the_parents_calibration(ascending_release):
    events = generate_ring_events(1, session_count=1500, has_timestamps=True)
    split = split_for_validation(sessionize(events, 1800).with_columns(entry=0))
    release = Candidate(make_training_job(), split, ascending_release).fit().export_for_evaluation()
    actual, expected = (decode_weights(each.files["gru+carnn/weights.npz"]) for each in (release, ascending_release))
    np.testing.assert_array_equal(actual["calibration"], expected["calibration"])


def test_round_refreshes_a_history_that_another_process_has_expired(harness, tmp_path):
    harness.add_events(start_time=time.time() - 3 * 86400, session_count=50)
    expire_events(History(ObjectStore(str(tmp_path))), 86400)
    settings = Settings(store=str(tmp_path))
    feeds = {"next": settings.get_feed("next")}
    [result] = train_feeds(feeds, harness.history, SideFeatures(), settings, ignore_progress)
    assert not isinstance(result, Failed)


def test_worse_candidate_is_rejected_with_its_reason(harness, ascending_release):
    harness.add_events(step=7, session_count=150)
    harness.add_events(start_time=NEW_EVENTS_TIME + 9000, session_count=150)
    result = harness.run_round(models=["gru"])
    assert (type(result), result.status.state) == (Rejected, "rejected")
    assert "worse than the live release" in result.status.reason
    assert harness.rollout_log.read_state().live == ascending_release.manifest.id
    assert result.release_id not in harness.rollout_log.store.list_directory("feeds/next/releases")


def test_similarity_model_replaces_a_more_accurate_predictor(tmp_path):
    events = generate_ring_events(1, has_timestamps=True)
    harness = TrainingHarness(tmp_path, train_release(events, feed_name="similar", feeds={"similar": Feed(("gru",))}))
    harness.add_events()
    result = harness.run_round(feed_name="similar", feeds={"similar": Feed()})
    assert result.status.state == "live"
    assert "live_mrr@20" not in result.status.metrics


def test_rollout_log_records_the_warm_and_the_scratch_attempt(harness, monkeypatch):
    def reject_weights(network, weights):
        raise ValueError("incompatible weights")

    monkeypatch.setattr(SequenceNetwork, "load_weights", reject_weights)
    harness.add_events(item_count=80)
    release_id = harness.run_round().release_id
    warm, scratch = RolloutLog(harness.rollout_log.store, "next").read_state().releases[release_id].attempts
    assert (warm.initialization, warm.passed, warm.reason) == ("warm", False, "incompatible weights")
    assert (scratch.initialization, scratch.passed) == ("scratch", True)
    assert scratch.metrics["mrr@20"] > scratch.metrics["live_mrr@20"]


def test_failing_model_is_omitted_from_the_release(harness, nan_carnn):
    result = train_on_events(
        make_training_job(), harness.rollout_log, spill_events([generate_ring_events(1, session_count=100)])
    )
    assert harness.load_release(result).manifest.models == ["gru"]
    assert result.status.state == "stored"
    assert "carnn failed" in result.status.reason


def test_candidate_is_rejected_if_its_only_model_fails(harness, nan_carnn):
    events = generate_ring_events(1, session_count=100)
    status = train_on_events(make_training_job(["carnn"]), harness.rollout_log, spill_events([events])).status
    assert status.state == "rejected"
    assert "NaN" in status.reason


def test_release_is_only_stored_after_a_rollback(harness, tmp_path, descending_release):
    save_releases(tmp_path, descending_release)
    harness.rollout_log.update_state(lambda state: state.promote_release(descending_release.manifest.id, ""))
    harness.rollout_log.update_state(lambda state: state.roll_back())
    harness.add_events(item_count=80)
    status = harness.run_round().status
    assert status.state == "stored"
    assert "paused after a rollback" in status.reason


def test_round_trains_from_scratch_after_scratch_every(harness):
    harness.add_events(item_count=80)
    assert harness.load_release(harness.run_round(scratch_every=0.001)).manifest.parent_id is None


def test_interrupted_save_registers_no_release(harness, ascending_release, monkeypatch):
    def save_partially(store, release):
        store.create_file(f"feeds/next/releases/{release.manifest.id}/gru+carnn/step.onnx", b"partial")
        raise InterruptedError

    harness.add_events(item_count=80)
    with monkeypatch.context() as patch:
        patch.setattr(registration, "save_release", save_partially)
        assert harness.run_round() == Failed("next", "InterruptedError()")
    assert list(harness.rollout_log.read_state().releases) == [ascending_release.manifest.id]
    assert isinstance(harness.run_round(), Released)


def test_release_is_only_stored_if_a_concurrent_round_goes_live_first(harness, monkeypatch):
    def save_after_concurrent_round(store, release):
        monkeypatch.setattr(registration, "save_release", save_release)
        assert harness.run_round(rollout="direct").status.state == "live"
        save_release(store, release)

    harness.add_events(item_count=80)
    monkeypatch.setattr(registration, "save_release", save_after_concurrent_round)
    status = harness.run_round(rollout="direct").status
    assert status.state == "stored"
    assert "live release changed" in status.reason

"""What a released nextpick stored must open, whole, in every later one. These tests and their fixtures are permanent.

`fixtures/write_fixtures.py` wrote `fixtures/format_1` under version 0.1.0 (ead68b2). Never regenerate it.
"""

import asyncio
import io
import json
from base64 import b64decode
from collections import Counter
from datetime import UTC, datetime
from math import inf
from types import SimpleNamespace
from urllib.request import urlopen

import msgspec
import numpy as np
import pytest

from nextpick.config.settings import Settings
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.sequential.network import SequenceNetwork
from nextpick.recommender import Recommender
from nextpick.releases.artifacts import load_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.history import History
from nextpick.streams.ingest.feedback_consumer import FeedbackConsumer
from tests.fixtures.write_fixtures import START_TIME, generate_events, write_json_lines
from tests.support.format_1 import BLEND_RELEASE, copy_store, read_fixture

LIVE_RELEASE, CANARY_RELEASE = "20270107-095521-f4ce4b", "20270107-095549-bf6837"
ERASED_USERS = "user-5", "user-6"
FIXTURE_TIME = datetime(2027, 1, 7, 9, 56, tzinfo=UTC)  # when expected.jsonl was written
FORWARDED_COUNT = 9  # events in forwarded.jsonl whose user has not been erased


def produce_fixture(deployment, topic):
    deployment.run_command("topics", "--partitions", 2)
    producer = deployment.create_producer()
    for record in read_fixture(topic):
        key, value = (record[field] and b64decode(record[field]) for field in ("key", "value"))
        producer.produce(f"{deployment.prefix}.{topic}", value, key, partition=record["partition"])
    assert producer.flush(60) == 0


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_store(tmp_path)


@pytest.mark.parametrize("release_id", sorted({case["release"] for case in read_fixture("expected")}))
def test_release_gives_the_same_lists(store, release_id, monkeypatch):
    # The hour and the weekday of a request are inputs of the sequence models.
    monkeypatch.setattr("nextpick.serving.request_handling.time", SimpleNamespace(time=FIXTURE_TIME.timestamp))
    cases = [case for case in read_fixture("expected") if case["release"] == release_id]
    recommender = Recommender.load("store", cases[0]["feed"], release_id, device="cpu")
    for case in cases:
        response = recommender.recommend(**case["query"])
        assert response.scores == pytest.approx(case["scores"], abs=5e-4)
        # Another CPU's rounding may reorder items with equal model scores. Backfilled items have the score 0.
        score_counts = Counter(case["scores"])
        ranks = [rank for rank, score in enumerate(case["scores"]) if score_counts[score] == 1 or score == 0]
        assert [response.items[rank] for rank in ranks] == [case["items"][rank] for rank in ranks]


def test_rollout_log_keeps_states_and_canary(store):
    rollout = RolloutLog(store, "next").read_state()
    assert (rollout.live, rollout.canary, rollout.last_trained_entry) == (LIVE_RELEASE, CANARY_RELEASE, 1)
    assert (rollout.canary_config.number, rollout.canary_config.percent, rollout.canary_config.deadline) == (
        3,
        50,
        None,
    )
    assert rollout.releases[LIVE_RELEASE].reason == "the first release"


def test_history_keeps_imported_and_streamed_events(store):
    (history := History(store)).refresh()
    events = [*generate_events("imported", START_TIME, 240), *read_fixture("events")]
    expected = [event for event in events if event.get("user_id") not in ERASED_USERS]
    columns = "event_id", "session_id", "user_id", "item_id", "event_type", "timestamp"
    assert sorted(history.read_events(inf).select(columns).rows()) == sorted(
        tuple(map(e.get, columns)) for e in expected
    )


def test_erasures_keep_users_and_linked_sessions(store):
    (erasures := ErasureLog(store)).refresh()
    assert [user for user in range(10) if erasures.get_cutoff(f"user-{user}") > START_TIME] == [5, 6]
    assert [index for index in range(10) if erasures.get_cutoff(None, f"imported-{index}") > START_TIME] == [5, 6]


def test_worker_restores_sessions_and_profiles_from_changelog(deployment):
    copy_store(deployment.directory)
    produce_fixture(deployment, "sessions")
    worker = deployment.start_worker("--session-timeout", "forever", "--profile-timeout", "forever")
    with urlopen(f"{worker.url}/dashboard/visitor?session_id=streamed-2") as response:
        state = json.load(response)
    expected = [event["item_id"] for event in read_fixture("events") if event["session_id"] == "streamed-2"]
    assert [interaction["item_id"] for interaction in state["interactions"]] == expected
    assert [interaction["item_id"] for interaction in state["profile"]] == expected

    sessions = sorted({event["session_id"] for event in read_fixture("events")})
    deployment.send_events({"session_id": session_id, "item_id": "item-0"} for session_id in sessions)
    responses = deployment.read_recommendations(deployment.create_consumer(), len(sessions))
    # The user of streamed-5 was erased before the changelog was written, and that of streamed-6 after.
    expected_lengths = dict.fromkeys(sessions, 4) | {"streamed-5": 1, "streamed-6": 1}
    assert {r["session_id"]: r["session_length"] for r in responses} == expected_lengths
    restored = [response for response in responses if response["session_length"] == 4]
    assert [r["session_id"] for r in restored if r["release"] == CANARY_RELEASE] == ["streamed-0"]


def test_worker_serves_forwarded_events_and_profile_updates(deployment):
    copy_store(deployment.directory)
    produce_fixture(deployment, "forwarded")
    deployment.start_worker()
    events = [event for event in read_fixture("events") if event.get("user_id") not in ERASED_USERS]
    expected = {event["event_id"]: int(event["event_id"][-1]) + 1 for event in events}
    # Partition 0 kept the events of its own sessions, so only their profile updates were forwarded.
    forwarded = deployment.read_recommendations(deployment.create_consumer(), FORWARDED_COUNT)
    assert len({response["event_id"] for response in forwarded}) == FORWARDED_COUNT
    assert all(response["session_length"] == expected[response["event_id"]] for response in forwarded)
    consumer, missing = (
        deployment.create_consumer("recommendations.for_you"),
        {e["event_id"] for e in events if "user_id" in e},
    )
    while missing:
        missing -= {response["event_id"] for response in deployment.read_recommendations(consumer, 1)}


async def test_feedback_is_summed(deployment):
    produce_fixture(deployment, "feedback")
    feedback = FeedbackConsumer(Settings(brokers=deployment.brokers, prefix=deployment.prefix))
    task = asyncio.create_task(feedback.run())
    await asyncio.wait_for(feedback.ready.wait(), 60)
    task.cancel()
    control = feedback.get_variant_metrics(LIVE_RELEASE, "control", 3)
    assert (control.session_count, control.case_count, control.hit_count, control.reciprocal_rank_sum) == (
        9,
        18,
        18,
        18,
    )
    assert (control.cases_squared, control.hits_squared, control.cases_times_hits) == (36, 36, 36)
    assert feedback.get_release_metrics(CANARY_RELEASE) == {"online_hit_rate": 1, "online_mrr": 1, "online_cases": 4}


@pytest.mark.parametrize(
    ("feed", "release_id", "component"), [("next", LIVE_RELEASE, "gru+carnn"), ("blend", BLEND_RELEASE, "lstm+strnn")]
)
def test_stored_weights_are_those_of_todays_network(store, feed, release_id, component):
    """A renamed attribute of the network would silently turn every warm start into training from scratch."""
    files = load_release(store, feed, release_id).files
    stored = np.load(io.BytesIO(files[f"{component}/weights.npz"]))
    network = SequenceNetwork(msgspec.json.decode(files["vocabulary.json"], type=Vocabulary), component.split("+"))
    expected = {name: values.shape for name, values in network.get_weights().items() if name != "table"}
    assert {name: stored[name].shape for name in stored if name not in ("table", "calibration")} == expected


def test_training_round_starts_from_the_stored_release(deployment):
    store = copy_store(deployment.directory)
    deployment.run_command("releases", "promote", LIVE_RELEASE)
    deployment.run_command(
        "import",
        write_json_lines(deployment.directory / "new.jsonl", generate_events("new", START_TIME + 200_000, 120)),
    )
    # The fixture's users buy the same items repeatedly, and the gate would count a withheld target as a miss.
    flags = "--scratch-every", "forever", "--purchase-cooldown", "0s"
    output = deployment.run_command("train", "--models", "next", *flags).stdout
    release = load_release(store, "next", output.strip())
    assert release.manifest.parent_id == LIVE_RELEASE
    assert release.manifest.metrics["mrr@20"] > 0.9

"""Learning from the stream, with real workers and Apache Kafka. The release knows nothing of this traffic."""

import json
from itertools import islice
from urllib.request import urlopen

import pytest

from tests.support.deployment import read_metric, wait_until
from tests.support.load import generate_traffic
from tests.support.synthetic_events import ITEM_COUNT

STEP = 17
SHIFTED_SESSIONS = [[f"item-{(first + STEP * n) % ITEM_COUNT}" for n in range(4)] for first in range(ITEM_COUNT)]


def send_traffic(deployment, consumer, events, batch_count):
    """Send batches of 100 `events`, each after the lists of the one before. Return the last batch's lists."""
    producer = deployment.create_producer()
    for _ in range(batch_count):
        for event in islice(events, 100):
            deployment.produce_event(producer, event)
        records = deployment.read_recommendations(consumer, 100)
    return records


def get_json(worker, path):
    with urlopen(worker.url + path) as response:
        return json.load(response)


def recommend_after(worker, item):
    return get_json(worker, f"/v1/recommendations?item_id=item-{item}&count=1")["items"]


def has_learned_shift(worker):
    return all(recommend_after(worker, item) == [f"item-{item + STEP}"] for item in range(0, 40, 4))


def test_workers_agree_on_trending_items(deployment):
    workers = [deployment.start_worker(wait=False) for _ in range(2)]
    for worker in workers:
        worker.wait_for_output("Worker ready")
    (producer := deployment.create_producer()).produce(f"{deployment.prefix}.counts", b"foreign")
    assert producer.flush(60) == 0
    expected_scores = pytest.approx([9 / 17, 5 / 17, 3 / 17], abs=0.005)
    deployment.send_events({"session_id": f"s{n}", "item_id": item_id} for n, item_id in enumerate("a" * 9 + "bbbbbcc"))
    deployment.send_events([{"session_id": "t", "item_id": "c", "context": {"market": "de"}}])
    for worker in workers:
        wait_until(lambda worker=worker: get_json(worker, "/v1/recommendations")["scores"] == expected_scores, 20)
        assert get_json(worker, "/v1/recommendations")["items"] == ["a", "b", "c"]
        assert read_metric(worker, "invalid_count_messages_total") == 1
        assert get_json(worker, "/v1/recommendations?market=de")["items"] == ["c", "a", "b"]


def test_worker_that_starts_after_crash_has_counts_and_weights(deployment, save_releases, ascending_release):
    save_releases(deployment.store, ascending_release)
    worker, consumer = deployment.start_worker("--count", 1), deployment.create_consumer()
    counts_consumer, events = deployment.create_consumer("counts"), generate_traffic(SHIFTED_SESSIONS, 100)
    send_traffic(deployment, consumer, events, 30)
    assert has_learned_shift(worker)
    counts_consumer.consume(10_000, 0.5)
    send_traffic(deployment, consumer, events, 2)
    wait_until(lambda: any(b"next" in message.value() for message in counts_consumer.consume(100, 0.1)))
    worker.process.kill()
    assert has_learned_shift(successor := deployment.start_worker("--count", 1))
    assert read_metric(successor, 'ranker_active{feed="next"}') == 1


def test_bad_canary_is_rolled_back_although_ranker_masks_it(
    deployment, save_releases, ascending_release, descending_release
):
    """Traffic follows the live release only at the start of a session, so the ranker has something to add."""
    canary_id = descending_release.manifest.id
    sessions = [[f"item-{(first + step) % ITEM_COUNT}" for step in (0, 1, 18, 35)] for first in range(0, ITEM_COUNT, 4)]
    save_releases(deployment.store, ascending_release, descending_release)
    deployment.run_command("releases", "canary", canary_id, "--percent", 50)
    worker, consumer = deployment.start_worker("--count", 1), deployment.create_consumer()
    send_traffic(deployment, consumer, generate_traffic(sessions, 100), 60)
    worker.stop()  # which publishes its last metrics
    deployment.start_command("train", "--every", "1h", "--models", "next", "--gate-sessions", 10**6)
    wait_until(lambda: deployment.list_releases()[1]["state"] == "rolled_back", interval_seconds=0.5)
    live, canary = deployment.list_releases()
    assert "significantly worse" in canary["reason"]
    assert canary["metrics"]["online_hit_rate"] < 0.05 < 0.3 < live["metrics"]["online_hit_rate"]
    assert min(each["metrics"]["published_hit_rate"] for each in (live, canary)) > 0.8

"""The worker as a process, on real Apache Kafka, with librdkafka as the other client."""

import json
import random
import re
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import confluent_kafka as kafka
import psutil
import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from tests.support.deployment import JAVA_PARTITIONER, LIBRDKAFKA_PARTITIONER, read_metric
from tests.support.serving import recommend_from_scratch
from tests.support.synthetic_events import START_TIME, make_interaction


def make_event(session_id, item_number):
    return {"session_id": session_id, "item_id": f"item-{item_number}", "timestamp": START_TIME + item_number}


def sum_committed_offsets(deployment):
    consumer = kafka.Consumer({"bootstrap.servers": deployment.brokers, "group.id": f"{deployment.prefix}.workers"})
    partitions = consumer.committed([kafka.TopicPartition(f"{deployment.prefix}.events", n) for n in range(4)], 30)
    consumer.close()
    return sum(max(0, partition.offset) for partition in partitions)


def test_event_sent_before_startup_gets_documented_record(deployment, save_releases, ascending_release):
    save_releases(deployment.store, ascending_release)
    deployment.run_command("topics", "--partitions", 1)
    event = {"session_id": 7, "user_id": "u", "item_id": "item-3", "event_id": "e", "timestamp": 1798884000000}
    deployment.send_events([event])
    worker = deployment.start_worker()
    [record] = deployment.read_records(deployment.create_consumer(), 1)
    response = json.loads(record.value())
    assert record.key() == b"7"
    assert len(response.pop("scores")) == 20
    assert re.fullmatch(rf"{deployment.prefix}\.events@[0-9a-f]{{8}}:0:0", response.pop("id"))
    assert response == {
        "session_id": "7",
        "user_id": "u",
        "event_id": "e",
        "feed": "next",
        "session_length": 1,
        "items": recommend_from_scratch(ascending_release, [make_interaction("item-3", 1798884000)]),
        "model": "gru+carnn",
        "release": ascending_release.manifest.id,
        "timestamp": "2027-01-02T10:00:00Z",
    }
    assert not any("libtorch" in region.path for region in psutil.Process(worker.process.pid).memory_maps())
    assert json.loads(deployment.run_command("tail", "--from-start", "--max", 1).stdout)["event_id"] == "e"


def test_sessions_are_complete_across_workers_with_any_partitioner(deployment, save_releases, ascending_release):
    save_releases(deployment.store, ascending_release)
    (deployment.directory / "nextpick.toml").write_text("online_ranker = false")  # lists must be exact
    workers = [deployment.start_worker(), deployment.start_worker()]
    consumer, unkeyed = deployment.create_consumer(), {"key": None, "partition": random.Random(0).randrange(4)}
    producers = [(JAVA_PARTITIONER, {}), (LIBRDKAFKA_PARTITIONER, {}), (JAVA_PARTITIONER, unkeyed)]
    for length, (partitioner, options) in enumerate(producers, 1):
        deployment.send_events([make_event(f"s{n}", length) for n in range(200)], partitioner, **options)
        responses = deployment.read_recommendations(consumer, 200)
        session = [make_interaction(f"item-{n}", START_TIME + n) for n in range(1, length + 1)]
        expected = length, tuple(recommend_from_scratch(ascending_release, session))
        assert {(response["session_length"], tuple(response["items"])) for response in responses} == {expected}
    assert all(read_metric(worker, "answered_total") > 100 for worker in workers)


def test_invalid_records_become_dead_letters_without_blocking_valid_ones(deployment):
    worker = deployment.start_worker()
    producer = deployment.create_producer(**{"message.max.bytes": 5_000_000, "compression.type": "zstd"})
    invalid_values = [b"\xff{", b'{"session_id": "s"}', None, b"x" * 3_000_000]
    for value in *invalid_values, b'{"user_id": 5, "item_id": "a"}':
        producer.produce(f"{deployment.prefix}.events", value, b"key", 2)
    producer.flush()
    letters = deployment.read_records(deployment.create_consumer("dead-letters"), len(invalid_values))
    assert [(letter.key(), letter.value()) for letter in letters] == [(b"key", value) for value in invalid_values]
    headers = {name: value.decode() for name, value in letters[1].headers()}
    assert "item_id" in headers.pop("reason")
    assert headers == {"topic": f"{deployment.prefix}.events", "partition": "2", "offset": "1"}
    [response] = deployment.read_recommendations(deployment.create_consumer(), 1)
    assert [response[name] for name in ("session_id", "user_id", "model", "release")] == [None, "5", "popular", None]
    assert read_metric(worker, "dead_letters_total") == len(invalid_values)


def test_sigterm_commits_all_answered_events(deployment):
    worker = deployment.start_worker()
    deployment.send_events([make_event("s", 1), make_event("s", 2)])
    deployment.read_recommendations(deployment.create_consumer(), 2)
    worker.process.terminate()
    assert worker.process.wait(60) == 0
    assert sum_committed_offsets(deployment) == 2


def test_existing_topic_with_custom_name_format_and_partition_count_is_read(deployment, tmp_path):
    name = f"{deployment.prefix}-clicks"
    flags = "--events-topic", name, "--format", "msgpack"
    assert "no such topic" in deployment.run_command("topics", *flags, exit_code=1).stderr
    admin = AdminClient({"bootstrap.servers": deployment.brokers})
    admin.create_topics([NewTopic(name, 3)])[name].result()
    (tmp_path / "log.csv").write_text("visit,item_id\na,1\na,2\n")
    deployment.run_command(*flags, "send", tmp_path / "log.csv", "--map", "session_id=visit", "--rate", 50)
    deployment.start_worker(*flags)
    responses = deployment.read_recommendations(deployment.create_consumer(), 2)
    assert [response["session_length"] for response in responses] == [1, 2]


def test_non_loopback_http_address_requires_token(deployment):
    assert "needs a token" in deployment.run_command("worker", "--http", "0.0.0.0:1", exit_code=2).stderr


def test_token_protects_metrics_but_not_probes(deployment, tmp_path):
    (tmp_path / "token").write_text("secret")
    worker = deployment.start_worker("--http-token-file", tmp_path / "token")
    assert urlopen(f"{worker.url}/readyz").status == 200
    with pytest.raises(HTTPError, match="401"):
        urlopen(f"{worker.url}/metrics")
    assert urlopen(Request(f"{worker.url}/metrics", headers={"Authorization": "Bearer secret"})).status == 200

"""No record on any input topic stops the worker. Runs worker processes on real Apache Kafka."""

import json
import random
from functools import partial

import pytest
from aiokafka import AIOKafkaProducer

from tests.support.deployment import Deployment, read_metric, wait_until
from tests.support.record_generator import PARTITION_COUNT, RecordGenerator, generate_long_id

FEEDS = "[feeds.for_you]\n[feeds.social]\n"  # social makes the worker read the users topic
ANY_TIMESTAMP = {"message.timestamp.after.max.ms": str(2**63 - 1)}


def start_worker(deployment, *flags):
    (deployment.directory / "nextpick.toml").write_text(FEEDS)
    return deployment.start_worker("--partitions", PARTITION_COUNT, *flags)


def read_response(deployment, consumer, event_id):
    while (response := deployment.read_recommendations(consumer, 1)[0])["event_id"] != event_id:
        pass
    return response


def stop_cleanly(worker):
    worker.process.terminate()
    assert worker.process.wait(60) == 0, worker.read_output()[-3000:]


@pytest.fixture(scope="module")
def shared_deployment(brokers, tmp_path_factory):
    with Deployment(brokers, tmp_path_factory.mktemp("inputs")) as deployment:
        start_worker(deployment)
        deployment.configure_topic("events", ANY_TIMESTAMP)
        yield deployment


def read_dead_letter(deployment, topic):
    consumer = deployment.create_consumer("dead-letters")
    while (
        dict((letter := deployment.read_records(consumer, 1, 30)[0]).headers())["topic"]
        != f"{deployment.prefix}.{topic}".encode()
    ):
        pass
    return letter


@pytest.mark.parametrize("units_per_second", [10**6, 10**9])
def test_kafka_timestamp_in_a_finer_unit_is_converted(shared_deployment, units_per_second):
    event = {"session_id": f"unit-{units_per_second}", "item_id": "a", "event_id": str(units_per_second)}
    shared_deployment.send_events([event], timestamp=1798884000 * units_per_second)
    assert (
        read_response(shared_deployment, shared_deployment.create_consumer(), event["event_id"])["timestamp"]
        == "2027-01-02T10:00:00Z"
    )


async def test_record_without_kafka_timestamp_is_answered(shared_deployment):
    async with AIOKafkaProducer(bootstrap_servers=shared_deployment.brokers) as producer:
        value = b'{"session_id": "no-time", "item_id": "a", "event_id": "no-time"}'
        await producer.send_and_wait(f"{shared_deployment.prefix}.events", value, timestamp_ms=-1)
    assert read_response(shared_deployment, shared_deployment.create_consumer(), "no-time")["session_length"] == 1


def test_dead_letter_is_truncated_to_fit_its_topic(shared_deployment):
    shared_deployment.configure_topic("dead-letters", {"max.message.bytes": "200000"})
    key, value = (random.Random(seed).randbytes(450_000) for seed in range(2))
    producer = shared_deployment.create_producer()
    producer.produce(f"{shared_deployment.prefix}.events", value, key, headers={"trace": b"1"})
    assert producer.flush(60) == 0
    letter = read_dead_letter(shared_deployment, "events")
    assert (letter.key(), letter.value()) == (key[:112_500], value[:56_250])
    assert dict(letter.headers())["reason"].endswith(b"; only its start is kept")
    assert dict(letter.headers())["trace"] == b"1"


def test_unreadable_forwarded_record_becomes_a_dead_letter(shared_deployment):
    producer = shared_deployment.create_producer()
    producer.produce(f"{shared_deployment.prefix}.forwarded", b"not msgpack")
    assert producer.flush(60) == 0
    assert read_dead_letter(shared_deployment, "forwarded").value() == b"not msgpack"


def test_tombstone_with_oversized_key_becomes_a_dead_letter(shared_deployment):
    # Each byte that is not UTF-8 decodes to a replacement character of three bytes.
    shared_deployment.send_items({b"\xff" * 450_000: None})
    assert read_dead_letter(shared_deployment, "items").key() == b"\xff" * 450_000


def test_truncated_session_keeps_newest_interactions_across_restart(deployment):
    generator, flags = random.Random(0), ("--count", 500)
    worker = start_worker(deployment, *flags)
    for topic in "sessions", "forwarded", "recommendations":
        deployment.configure_topic(topic, {"max.message.bytes": "65536"})
    items = [generate_long_id(generator) for _ in range(31)]
    deployment.send_events(
        {"session_id": "s", "user_id": "u", "item_id": item, "event_id": item} for item in items[:30]
    )
    deployment.read_recommendations(deployment.create_consumer("recommendations.for_you"), 30)
    for topic in "sessions", "forwarded", "recommendations":
        wait_until(partial(read_metric, worker, f'truncations_total{{topic="{deployment.prefix}.{topic}"}}'))
    stop_cleanly(worker)
    start_worker(deployment, *flags)
    # The first of these is a duplicate only if the restored session still has its newest interaction.
    deployment.send_events(
        {"session_id": "s", "user_id": "u", "item_id": item, "event_id": item} for item in items[29:31]
    )
    assert read_response(deployment, deployment.create_consumer(), items[30])["session_length"] == 31


@pytest.mark.parametrize("seed", [0])
def test_no_record_on_any_input_topic_stops_the_worker(
    deployment, save_releases, ascending_release, for_you_release, seed
):
    save_releases(deployment.store, ascending_release)
    save_releases(deployment.store, for_you_release)
    worker = start_worker(deployment)
    topics = "items", "users", "withdrawn", "events", "forwarded"
    for topic in topics:
        deployment.configure_topic(topic, ANY_TIMESTAMP)
    generator, delivered = RecordGenerator(seed), dict.fromkeys(topics, 0)
    producers = [
        deployment.create_producer(
            **{"compression.type": codec, "message.max.bytes": 10**7, "enable.idempotence": False}
        )
        for codec in ("none", "gzip", "snappy", "lz4", "zstd")
    ]

    def count_delivery(error, record):
        # The broker rejects some, such as a record without a key on a compacted topic.
        delivered[record.topic().removeprefix(f"{deployment.prefix}.")] += error is None

    for topic in topics:
        for _ in range(600):
            record = generator.generate_record(topic)
            if topic in topics[:3]:
                record["key"] = record["key"] or b""  # a null key would make the broker reject the whole batch
            generator.random.choice(producers).produce(
                f"{deployment.prefix}.{topic}", **record, on_delivery=count_delivery
            )
        assert not any(producer.flush(60) for producer in producers)
    assert min(delivered.values()) > 300

    def check_worker_responds(worker, name):
        """Send events behind the generated records of every partition, through both the events and forwarded topics."""
        consumer, pending_ids = deployment.create_consumer("recommendations.for_you"), set()
        for partition in range(PARTITION_COUNT):
            event_ids = [f"{name}-{partition}-{index}" for index in range(8)]
            deployment.send_events(
                ({"user_id": id, "item_id": "item-1", "event_id": id} for id in event_ids), partition=partition
            )
            pending_ids.update(event_ids)

        def has_all_responses():
            assert worker.process.poll() is None, worker.read_output()[-3000:]
            pending_ids.difference_update(
                json.loads(record.value())["event_id"] for record in consumer.consume(1000, 0.1)
            )
            return not pending_ids

        wait_until(has_all_responses)
        stop_cleanly(worker)

    check_worker_responds(worker, "first")
    check_worker_responds(start_worker(deployment), "restarted")

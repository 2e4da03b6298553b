"""The Python client, the commands and third-party Kafka clients, against one worker process."""

import asyncio
import json
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from nextpick.client import AsyncClient, BadEvent, Client, NextpickError
from nextpick.demo.local_broker import build_java_command, fetch_jars
from tests.support.deployment import LIBRDKAFKA_PARTITIONER, Deployment
from tests.support.programs import install_conda_program
from tests.support.published_schemas import RECOMMENDATION_WITHOUT_ID, validate_record

KAFKA_TOOLS_JAR = (
    "4eb9a7fbfd63badfd8d1a677aa2d54b47b2b2d442ff7d68fd223972afea1954c",
    "org/apache/kafka/kafka-tools/4.4.0/kafka-tools-4.4.0.jar",
)


def create_client(deployment, client_class=Client):
    return client_class(brokers=deployment.brokers, prefix=deployment.prefix)


def generate_session_events(event_count=3):
    """Return the events of a new session, padded so that a producer compresses them."""
    session_id = secrets.token_hex(4)
    return [
        {"session_id": session_id, "item_id": index, "event_id": f"e{index}", "page": "x" * 200}
        for index in range(event_count)
    ]


def assert_recommended_in_order(recommendations, events):
    for session_length, event in enumerate(events, 1):
        recommendation = next(recommendations)
        assert (recommendation.session_id, recommendation.event_id) == (event["session_id"], event["event_id"])
        assert recommendation.session_length == session_length


@pytest.fixture(scope="module")
def shared_deployment(brokers, tmp_path_factory):
    with Deployment(brokers, tmp_path_factory.mktemp("deployment")) as deployment:
        deployment.start_worker()
        yield deployment


@pytest.fixture
def recommendations(shared_deployment):
    with create_client(shared_deployment) as client:
        yield client.picks(idle=60)


@pytest.fixture(scope="module")
def other_feed(shared_deployment):
    """The name of a feed whose topic holds recommendations with the ids a, b, a and c."""
    producer, topic = shared_deployment.create_producer(), f"{shared_deployment.prefix}.recommendations.other"
    for record_id in "abac":
        producer.produce(topic, json.dumps(RECOMMENDATION_WITHOUT_ID | {"id": record_id}))
    assert producer.flush(60) == 0
    return "other"


def test_client_receives_recommendation_for_its_event(shared_deployment):
    timestamp = datetime(2027, 1, 2, tzinfo=UTC)
    with create_client(shared_deployment) as client:
        recommendations = client.picks(idle=60)
        client.send({"user_id": 7, "item_id": "007", "timestamp": timestamp})
        recommendation = next(recommendations)
    assert (recommendation.user_id, recommendation.session_id, recommendation.timestamp) == ("7", None, timestamp)
    for topic, schema_name in ("recommendations", "recommendation"), ("events", "event"):
        records = shared_deployment.read_records(shared_deployment.create_consumer(topic), 1)
        validate_record(json.loads(records[0].value()), schema_name)


def test_closed_client_rejects_send(shared_deployment):
    with create_client(shared_deployment) as client:
        pass
    with pytest.raises(NextpickError, match="not open"):
        client.send({"user_id": 7, "item_id": 1})


async def test_async_client_supports_concurrent_tasks(shared_deployment):
    session_ids = {f"task{index}" for index in range(20)}
    async with create_client(shared_deployment, AsyncClient) as client:
        recommendations = await client.picks(idle=60)
        await asyncio.gather(*(client.send({"session_id": session_id, "item_id": 1}) for session_id in session_ids))
        assert {(await anext(recommendations)).session_id for _ in session_ids} == session_ids


def test_close_unblocks_reader_on_another_thread(shared_deployment):
    with ThreadPoolExecutor(1) as executor:
        with create_client(shared_deployment) as client:
            future = executor.submit(list, client.picks())
            client.send_users({"user_id": "u"})
        assert future.result(30) == []


@pytest.mark.parametrize("compression", ["gzip", "snappy", "lz4", "zstd"])
def test_confluent_kafka_producer(shared_deployment, recommendations, compression):
    producer = shared_deployment.create_producer(LIBRDKAFKA_PARTITIONER, **{"compression.type": compression})
    events = generate_session_events()
    for event in events:
        shared_deployment.produce_event(producer, event)
    assert producer.flush(60) == 0
    assert_recommended_in_order(recommendations, events)


def test_kcat_produces_and_consumes(shared_deployment, recommendations):
    kcat = [install_conda_program("kafkacat", ">=1.7", "kcat"), "-q", "-b", shared_deployment.brokers]
    prefix, events = shared_deployment.prefix, generate_session_events()
    lines = "".join(f"{json.dumps(event)}\n" for event in events)
    subprocess.run([*kcat, "-P", "-p", "0", "-t", f"{prefix}.events"], input=lines, text=True, check=True, timeout=60)
    assert_recommended_in_order(recommendations, events)
    output = subprocess.check_output([*kcat, "-C", "-e", "-t", f"{prefix}.recommendations"], timeout=60)
    assert [json.loads(line)["session_id"] for line in output.splitlines()].count(events[0]["session_id"]) == 3


def test_java_console_producer(shared_deployment, recommendations):
    java = build_java_command(fetch_jars() + fetch_jars(pinned_jars=[KAFKA_TOOLS_JAR]))
    command = [*java, "org.apache.kafka.tools.ConsoleProducer", "--bootstrap-server", shared_deployment.brokers]
    command += ["--topic", f"{shared_deployment.prefix}.events", "--reader-property", "parse.key=true"]
    command += ["--compression-codec", "snappy"]  # Java frames snappy differently from librdkafka.
    events = generate_session_events()
    lines = "".join(f"{event['session_id']}\t{json.dumps(event)}\n" for event in events)
    subprocess.run(command, input=lines, text=True, check=True, timeout=120)
    assert_recommended_in_order(recommendations, events)


@pytest.mark.parametrize(
    ("invalid_event", "expected_reason"),
    [
        ({"item_id": 1}, "neither session_id nor user_id"),
        ({"item_id": 1, "userid": 2, "session_id": 3}, "unknown field 'userid'"),
        ({"item_id": 1, "user_id": 2, "rating": float("nan")}, "finite"),
        ([{"item_id": 1, "user_id": 2}], "expected a dict"),
    ],
)
def test_invalid_event_aborts_whole_call(shared_deployment, recommendations, invalid_event, expected_reason):
    event = {"session_id": secrets.token_hex(4), "item_id": 1}
    with create_client(shared_deployment) as client:
        with pytest.raises(BadEvent, match=f"event 2: .*{expected_reason}"):
            client.send(event | {"event_id": "aborted"}, invalid_event)
        client.send(event | {"event_id": "sent"})
    assert next(recommendations).event_id == "sent"


def test_metadata_is_keyed_json_in_any_wire_format(deployment):
    (deployment.directory / "items.csv").write_text("sku,price,categories\n007,9.5,a|b\n")
    result = deployment.run_command("send", "items.csv", "--to=items", "--map=item_id=sku", "--format=msgpack")
    assert "Sent 1 items" in result.stdout
    with create_client(deployment) as client:
        with pytest.raises(BadEvent, match="item 1: price"):
            client.send_items({"item_id": 8, "price": "cheap"})
        client.send_items({"item_id": 8, "available": False, "brand": "x"})
        client.withdraw_items("007")
        client.send_users({"user_id": 1, "friends": [2]})
    records = deployment.read_records(deployment.create_consumer("items"), 3)
    records += deployment.read_records(deployment.create_consumer("users"), 1)
    keys_and_values = [(record.key(), record.value() and json.loads(record.value())) for record in records]
    assert keys_and_values == [
        (b"007", {"item_id": "007", "price": 9.5, "categories": ["a", "b"]}),
        (b"8", {"item_id": "8", "available": False, "brand": "x"}),
        (b"007", None),
        (b"1", {"user_id": "1", "friends": ["2"]}),
    ]
    for (_, value), schema_name in zip(keys_and_values, ["item", "item", None, "user"], strict=True):
        if schema_name:
            validate_record(value, schema_name)


def test_client_deduplicates_feed_topic(shared_deployment, other_feed):
    with create_client(shared_deployment) as client:
        recommendations = client.picks(other_feed, from_start=True, idle=60)
        assert [next(recommendations).id for _ in range(3)] == ["a", "b", "c"]


def test_reader_starts_at_end_and_stops_when_idle(shared_deployment, other_feed):
    with create_client(shared_deployment) as client:
        assert list(client.picks(other_feed, idle=0.1)) == []


def test_unknown_feed_raises(shared_deployment):
    with (
        create_client(shared_deployment) as client,
        pytest.raises(NextpickError, match=r"no topic .*recommendations\.absent"),
    ):
        client.picks("absent")


def test_tail_command_keeps_duplicates(shared_deployment, other_feed):
    result = shared_deployment.run_command("tail", "--feed", other_feed, "--from-start", "--max", 4)
    assert [json.loads(line)["id"] for line in result.stdout.splitlines()] == list("abac")


def test_send_imports_no_large_dependency(shared_deployment, recommendations):
    script = f"""
import sys
from nextpick.client import Client
with Client(brokers="{shared_deployment.brokers}", prefix="{shared_deployment.prefix}") as client:
    client.send(dict(session_id="imports", item_id=1))
print(sys.modules.keys() & {{"torch", "faust", "numpy", "polars", "onnxruntime"}})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.stdout, result.stderr, next(recommendations).session_id) == ("set()\n", "", "imports")

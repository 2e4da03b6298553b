"""Avro with a real schema registry and with worker processes. One module holds these so that Apicurio starts once."""

import json
from urllib.error import HTTPError
from urllib.request import urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.client import Client
from nextpick.config.settings import load_settings
from nextpick.records.codecs import EventEncoder, make_event_decoder
from nextpick.records.events import BadEvent, Event
from nextpick.records.registry_client import RegistryError
from nextpick.utils.processes import find_free_port
from tests.support.event_records import assert_rejected_or_storable, corrupt_bytes
from tests.support.schema_registry import (
    CLICK_PAYLOAD,
    CLICK_SCHEMA,
    GUID,
    GUID_HEADERS,
    ORDER,
    ORDER_EVENTS,
    ORDER_FIELD_PATHS,
    ORDER_SCHEMA,
    add_prefix,
    build_record_schema,
    encode_framed,
    make_entry,
    make_order_decoder,
    register_schema,
    run_apicurio_registry,
    run_mock_registry,
)


@pytest.fixture(scope="module")
def registry_url(tmp_path_factory):
    with run_apicurio_registry(tmp_path_factory.mktemp("registry")) as url:
        yield url


@pytest.fixture(scope="module")
def order_value(registry_url):
    return encode_framed(register_schema(registry_url, ORDER_SCHEMA), ORDER_SCHEMA, ORDER)


def test_each_record_is_decoded_with_its_writer_schema(registry_url, order_value):
    schema = build_record_schema("shop.Click", user_id="int", item_id="string")
    click_value = encode_framed(register_schema(registry_url, schema), schema, {"user_id": 7, "item_id": "007"})
    decode = make_order_decoder(registry_url)
    assert decode(order_value, 0) == ORDER_EVENTS
    assert decode(click_value, 5) == [Event("007", "view", 5, user_id="7")]


def test_encoder_normalizes_field_types(registry_url):
    settings = load_settings({"format": "avro", "registry_url": registry_url})
    fields = {"user_id": 7, "item_id": 1, "timestamp": "2027-01-02T10:00Z", "context": {"a": 1}}
    value = EventEncoder(settings).encode_event(fields).value
    assert make_event_decoder(settings)(value, 0) == [Event("1", "view", 1798884000, '{"a":1}', user_id="7")]


def test_invalid_record_is_rejected_with_reason(registry_url, order_value):
    recursive_id = register_schema(registry_url, build_record_schema("Recursive", next=["null", "Recursive"]))
    null_array_schema = build_record_schema("NullArray", nulls={"type": "array", "items": "null"})
    null_array_id, order_id = register_schema(registry_url, null_array_schema), int.from_bytes(order_value[1:5])
    for value, expected_reason in [
        (add_prefix(65536, order_value[5:]), "schema 65536 cannot be used: the registry does not have it"),
        (order_value[:-3], "does not match schema"),
        (order_value + b"x", "not exactly one"),
        (add_prefix(order_id, bytes(300_000)), "limit is 262144"),
        (encode_framed(order_id, ORDER_SCHEMA, ORDER | {"rating": float("nan")}), "finite"),
        (add_prefix(recursive_id, b"\2" * 200_000), "contains itself"),
        (add_prefix(null_array_id, b"\xfe" * 8 + b"\1"), "array of empty values"),
    ]:
        with pytest.raises(BadEvent, match=expected_reason):
            make_order_decoder(registry_url)(value, 0)


def test_corrupt_record_is_rejected_or_storable(registry_url, order_value):
    decode = make_order_decoder(registry_url)

    @given(corrupt_bytes(order_value[5:]) | st.binary(max_size=20))
    def check_payload(payload):
        assert_rejected_or_storable(decode, order_value[:5] + payload)

    check_payload()


def test_unreachable_or_wrong_registry_url_does_not_reject_record(registry_url, order_value):
    for url in f"http://127.0.0.1:{find_free_port()}", f"{registry_url}/wrong":
        with pytest.raises(RegistryError, match="Check registry_url") as failure:
            make_order_decoder(url)(order_value, 0)
        assert not isinstance(failure.value, BadEvent)


def test_worker_reads_mapped_and_native_records_from_custom_topic(registry_url, order_value, deployment):
    topic, producer = f"Shop_Orders.v2-{deployment.prefix}", deployment.create_producer()
    for value in order_value, b'{"user_id": "u", "item_id": "json"}':
        producer.produce(topic, value)
    assert producer.flush(60) == 0
    settings = {"format": "avro", "registry_url": registry_url, "events_topic": topic}
    settings_toml, fields_toml = (
        "\n".join(f'{name} = "{value}"' for name, value in table.items()) for table in (settings, ORDER_FIELD_PATHS)
    )
    (deployment.directory / "nextpick.toml").write_text(f"{settings_toml}\n[mapping.fields]\n{fields_toml}")
    with Client(brokers=deployment.brokers, prefix=deployment.prefix, **settings) as client:
        client.send({"user_id": "u", "item_id": 3, "timestamp": "2027-01-02T10:00:01Z", "context": {"hour": 10}})
    report = deployment.run_command("check", "--topic", topic).stdout
    assert "3 events would be read, 1 refused" in report and "offset 1: the record does not start with" in report
    deployment.start_worker()
    recommendations = deployment.read_recommendations(deployment.create_consumer(), 3)
    assert [recommendation["session_length"] for recommendation in recommendations] == [1, 2, 3]
    assert len({recommendation["id"] for recommendation in recommendations}) == 3


def test_http_intake_returns_503_when_registry_is_unreachable(deployment):
    worker = deployment.start_worker("--format", "avro", "--registry-url", f"http://127.0.0.1:{find_free_port()}")
    with pytest.raises(HTTPError) as failure:
        urlopen(f"{worker.url}/v1/events", json.dumps({"session_id": "s", "item_id": "a"}).encode())
    assert failure.value.code == 503 and "registry" in json.load(failure.value)["error"]


def test_worker_passes_schema_header_to_decoder(deployment):
    with run_mock_registry() as registry:
        registry.guid_schemas[GUID] = make_entry(CLICK_SCHEMA)
        deployment.start_worker("--format", "avro", "--registry-url", registry.url)
        producer, topic = deployment.create_producer(), f"{deployment.prefix}.events"
        producer.produce(topic, add_prefix(2**31), partition=0)
        producer.produce(topic, CLICK_PAYLOAD, partition=0, headers=GUID_HEADERS)
        assert producer.flush(60) == 0
        recommendations = deployment.read_recommendations(deployment.create_consumer(), 1)
    assert [recommendation["user_id"] for recommendation in recommendations] == ["u"]

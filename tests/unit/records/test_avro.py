"""Records of Confluent's serializers, decoded against a mock registry."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.settings import load_settings
from nextpick.errors import NextpickError
from nextpick.records.codecs import make_event_decoder
from nextpick.records.events import BadEvent, Event
from tests.support.schema_registry import (
    CLICK,
    CLICK_PAYLOAD,
    CLICK_SCHEMA,
    GUID,
    GUID_HEADERS,
    add_prefix,
    build_record_schema,
    encode_framed,
    make_entry,
    run_mock_registry,
)

SEARCH_SCHEMA = build_record_schema("shop.Search", item_id="long", user_id="string")
EXPECTED_EVENTS = [Event("7", "view", 5, user_id="u")]


@pytest.fixture
def registry():
    with run_mock_registry() as server:
        yield server


def make_decoder(registry, **settings):
    return make_event_decoder(load_settings({"format": "avro", "registry_url": registry.url} | settings))


def extend_click_schema(field):
    return CLICK_SCHEMA | {"fields": [*CLICK_SCHEMA["fields"], field]}


def test_top_level_union_of_references(registry):
    registry.versions = {"shop.Click": make_entry(CLICK_SCHEMA), "shop.Search": make_entry(SEARCH_SCHEMA)}
    registry.schemas[1] = make_entry(["shop.Search", "shop.Click"], references=registry.versions)
    decode = make_decoder(registry)
    for record in CLICK, CLICK | {"item_id": 7}:
        assert decode(encode_framed(1, [SEARCH_SCHEMA, CLICK_SCHEMA], record), 5) == EXPECTED_EVENTS


def test_invalid_field_default_is_ignored(registry):
    registry.schemas[1] = make_entry(extend_click_schema({"name": "note", "type": "string", "default": None}))
    assert make_decoder(registry)(add_prefix(1, CLICK_PAYLOAD + b"\0"), 5) == EXPECTED_EVENTS


def test_schema_guid_in_header(registry):
    registry.guid_schemas[GUID] = make_entry(CLICK_SCHEMA)
    assert make_decoder(registry)(CLICK_PAYLOAD, 5, GUID_HEADERS) == EXPECTED_EVENTS


def test_schema_in_non_default_context(registry):
    registry.context_schemas[1, "clicks-value"] = make_entry(CLICK_SCHEMA)
    assert make_decoder(registry, events_topic="clicks")(add_prefix(1), 5) == EXPECTED_EVENTS


def test_same_schema_id_in_two_contexts(registry):
    registry.context_schemas[1, "clicks-value"], registry.schemas[1] = (
        make_entry(CLICK_SCHEMA),
        make_entry(SEARCH_SCHEMA),
    )
    decode = make_decoder(registry, events_topic="clicks")
    for value in add_prefix(1), encode_framed(1, SEARCH_SCHEMA, CLICK | {"item_id": 7}), add_prefix(1):
        assert decode(value, 5) == EXPECTED_EVENTS


@pytest.mark.parametrize(
    "settings", [{"format": "avro"}, {"format": "json"}, {"format": "json", "mapping": {"fields": {"rating": "stars"}}}]
)
def test_json_schema_framing(registry, settings):
    registry.schemas[1] = make_entry({"type": "object"}, schemaType="JSON")
    assert list(make_decoder(registry, **settings)(add_prefix(1, json.dumps(CLICK).encode()), 5)) == EXPECTED_EVENTS


@pytest.mark.parametrize("wire_format", ["avro", "json"])
def test_framed_json_keeps_nesting_limit(registry, wire_format):
    registry.schemas[1] = make_entry({"type": "object"}, schemaType="JSON")
    payload = b'{"user_id":"u","item_id":"7","unused":' + b"[" * 200 + b"]" * 200 + b"}"
    with pytest.raises(BadEvent, match="nested more than 128"):
        make_decoder(registry, format=wire_format)(add_prefix(1, payload), 5)


@pytest.mark.parametrize(
    ("avro_type", "logical_type", "value"),
    [
        ("long", "timestamp-millis", 2**63 - 1),
        ("long", "local-timestamp-micros", -(2**63)),
        ("int", "date", 2**31 - 1),
        ("string", "uuid", ""),
    ],
)
def test_unrepresentable_value_in_unused_field(registry, avro_type, logical_type, value):
    field_type = {"type": avro_type, "logicalType": logical_type}
    registry.schemas[1] = make_entry(extend_click_schema({"name": "unused", "type": field_type}))
    record = encode_framed(1, extend_click_schema({"name": "unused", "type": avro_type}), CLICK | {"unused": value})
    assert make_decoder(registry)(record, 5) == EXPECTED_EVENTS


def test_unrepresentable_event_timestamp_is_rejected(registry):
    schema = extend_click_schema({"name": "timestamp", "type": {"type": "long", "logicalType": "timestamp-millis"}})
    registry.schemas[1] = make_entry(schema)
    with pytest.raises(BadEvent, match="out of range"):
        make_decoder(registry)(encode_framed(1, schema, CLICK | {"timestamp": 2**63 - 1}), 5)


def test_soft_deleted_reference(registry):
    registry.versions["shop.Click"], registry.deleted_subjects = make_entry(CLICK_SCHEMA), {"shop.Click"}
    registry.schemas[1] = make_entry(build_record_schema("Wrapper", click="shop.Click"), references=["shop.Click"])
    fields = {"user_id": "click.user_id", "item_id": "click.item_id"}
    assert make_decoder(registry, mapping={"fields": fields})(add_prefix(1), 5) == EXPECTED_EVENTS


@pytest.mark.parametrize("schema_id", [2**31, 2**32 - 1])
def test_schema_id_above_int32_is_bad_event(registry, schema_id):
    with pytest.raises(BadEvent, match="the limit is 2147483647"):
        make_decoder(registry)(add_prefix(schema_id), 5)


@pytest.mark.parametrize(
    ("entry", "expected_reason"),
    [
        (make_entry("shop.Click", references=["shop.Click"]), "does not have version 1 of subject shop.Click"),
        (make_entry("Cycle", references=["Cycle"]), "references are nested"),
        (make_entry({"type": "array"}), "cannot be used"),
        (make_entry({}, schemaType="PROTOBUF"), "expected AVRO or JSON"),
    ],
)
def test_unusable_schema_is_bad_event(registry, entry, expected_reason):
    registry.schemas[1], registry.versions["Cycle"] = entry, make_entry("Cycle", references=["Cycle"])
    with pytest.raises(BadEvent, match=expected_reason):
        make_decoder(registry)(add_prefix(1), 5)


def test_guid_is_bad_event_on_registry_without_guids(registry):
    registry.guid_schemas = None
    with pytest.raises(BadEvent, match="does not have it"):
        make_decoder(registry)(CLICK_PAYLOAD, 5, GUID_HEADERS)


def test_arbitrary_record_raises_only_bad_event(registry):
    registry.schemas[1] = make_entry(CLICK_SCHEMA)
    decode = make_decoder(registry)
    prefixes = st.sampled_from([b"", b"\0", b"\1", add_prefix(1, b"")])
    values = st.none() | st.builds(bytes.__add__, prefixes, st.binary(max_size=20))

    @given(values, st.lists(st.tuples(st.just("__value_schema_id"), values), max_size=1))
    def check_record(value, headers):
        try:
            events = decode(value, 5, headers)
        except BadEvent as error:
            assert str(error)
        else:
            assert len(events) == 1

    check_record()


@pytest.mark.parametrize("record", [(add_prefix(1), 5), (CLICK_PAYLOAD, 5, GUID_HEADERS)], ids=["id", "guid"])
@pytest.mark.parametrize(
    "response",
    [(500, {"error_code": 50001}), (429, {}), (403, {}), (404, b"<html>"), (400, b""), (200, b"<html>"), (200, {})],
)
def test_registry_outage_does_not_reject_record(registry, response, record):
    registry.schemas[1] = registry.guid_schemas[GUID] = make_entry(CLICK_SCHEMA)
    registry.forced_response, decode = response, make_decoder(registry)
    with pytest.raises(NextpickError, match="Check registry_url"):
        decode(*record)
    registry.forced_response = None
    assert decode(*record) == EXPECTED_EVENTS

"""Decoding and validation of JSON and msgpack event records."""

import json

import msgpack
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.settings import Settings
from nextpick.records.codecs import EventEncoder, make_event_decoder
from nextpick.records.events import BadEvent, Event, parse_context
from nextpick.records.mapping import EventMapping
from tests.support.event_records import assert_rejected_or_storable, corrupt_bytes

SERIALIZERS = {"json": lambda record: json.dumps(record).encode(), "msgpack": msgpack.packb}
decode_json = make_event_decoder(Settings())


@pytest.fixture(
    scope="module",
    params=[(wire_format, fields) for wire_format in SERIALIZERS for fields in ({}, {"user_id": "customer.id"})],
    ids=["json", "mapped json", "msgpack", "mapped msgpack"],
)
def settings(request):
    wire_format, fields = request.param
    return Settings(format=wire_format, mapping=EventMapping(fields))


def decode_event(**fields):
    [event] = decode_json(json.dumps({"session_id": "s", "item_id": "i"} | fields).encode(), 99.0)
    return event


def build_nested_list(depth):
    return [build_nested_list(depth - 1)] if depth else 0


def test_ids_are_opaque_strings():
    event = decode_event(item_id=17, session_id="007", user_id=2**63, unknown_field={"a": 1})
    assert (event.item_id, event.session_id, event.user_id) == ("17", "007", "9223372036854775808")


def test_equal_session_id_and_user_id_have_different_session_keys():
    assert decode_event(session_id="7").session_key != decode_event(session_id=None, user_id="7").session_key


@pytest.mark.parametrize(
    "timestamp",
    ["2027-01-02T10:00:00Z", "2027-01-02t11:00:00+01:00", 1798884000, 1798884000000, 1798884000000000, "1798884000"],
)
def test_timestamp_formats(timestamp):
    assert decode_event(timestamp=timestamp).timestamp == 1798884000


def test_missing_timestamp_defaults_to_record_time():
    assert decode_event().timestamp == 99.0


def test_context_keeps_only_scalars_as_strings():
    event = decode_event(context={"hour": 18, "device": "mobile", "page": {"url": "x"}})
    assert parse_context(event.context) == [("hour", "18"), ("device", "mobile")]


def test_msgpack_timestamp_extension():
    record = {"user_id": 7, "item_id": "a", "timestamp": msgpack.Timestamp(1798884000)}
    [event] = make_event_decoder(Settings(format="msgpack"))(msgpack.packb(record), 1.0)
    assert (event.user_id, event.timestamp) == ("7", 1798884000)


@pytest.mark.parametrize(
    ("valid_fields", "invalid_fields", "expected_reason"),
    [
        ({"x": build_nested_list(127)}, {"x": build_nested_list(128)}, "more than 128 levels"),
        ({"x": [[]] * 500, "y": "[" * 500}, {"x": "x" * 262_144}, "limit is 262144"),
        ({"event_id": "é" * 1024}, {"event_id": "é" * 1025}, "event_id must have at most 1024"),
        ({"context": {"a": "x" * 2040}}, {"context": {"a": "x" * 2041}}, "limit is 2048"),
        ({"rating": "4.5"}, {"rating": "nan"}, "finite"),
        ({"rating": -1}, {"rating": float("inf")}, "finite|malformed"),
        ({"timestamp": 0}, {"timestamp": True}, "timestamp"),
    ],
    ids=["depth", "size", "id", "context", "nan", "infinity", "timestamp"],
)
def test_limit_boundary(settings, valid_fields, invalid_fields, expected_reason):
    def decode_fields(fields):
        return make_event_decoder(settings)(SERIALIZERS[settings.format]({"user_id": "u", "item_id": "i"} | fields), 0)

    assert decode_fields(valid_fields)[0].item_id == "i"
    with pytest.raises(BadEvent, match=expected_reason):
        decode_fields(invalid_fields)


@pytest.mark.parametrize(
    ("value", "expected_reason"),
    [
        (None, "empty"),
        (b'{"session_id": "s"}', "item_id"),
        (b'{"item_id": "i", "session_id": ""}', "neither"),
        (b'{"item_id": "i", "user_id": "u", "timestamp": "noon"}', "timestamp 'noon'"),
        (b'{"item_id": "i", "user_id": "u", "timestamp": 1e300}', "timestamp"),
        (b'{"item_id": "i", "user_id": "u", "timestamp": "nan"}', "timestamp"),
        (b'{"item_id": "\xff", "user_id": "u"}', "UTF-8"),
        (b'{"item_id": "i", "user_id": "\\u0000u"}', "NUL"),
        (b'{"item_id": "' + b"x" * 2000 + b'", "user_id": "u"}', "at most 1024"),
        (b'{"x":' + b"[" * 100_000, "nested more than 128"),
        (b" " * 300_000, "limit is 262144"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_record_is_rejected_with_reason(value, expected_reason):
    with pytest.raises(BadEvent, match=expected_reason):
        decode_json(value, 0)


scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text(max_size=8)
field_values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.text(max_size=3), scalars, max_size=2)
field_names = st.sampled_from(
    ["item_id", "user_id", "timestamp", "context", "rating", "event_type", "event_id", "customer"]
)


@given(overrides=st.dictionaries(field_names, field_values, max_size=3))
def test_arbitrary_record_is_rejected_or_storable(settings, overrides):
    record = {"session_id": "s", "item_id": "i"} | overrides
    assert_rejected_or_storable(make_event_decoder(settings), SERIALIZERS[settings.format](record))


@given(data=st.data())
def test_corrupt_record_is_rejected_or_storable(settings, data):
    record = {"user_id": 7, "item_id": "é", "rating": 4.5, "timestamp": "2027-01-02T10:00Z", "context": {"a": [1]}}
    value = data.draw(corrupt_bytes(SERIALIZERS[settings.format](record)))
    assert_rejected_or_storable(make_event_decoder(settings), value)


def test_encoded_event_decodes_to_normalized_event(settings):
    fields = {"user_id": 7, "item_id": 1, "timestamp": "2027-01-02T10:00Z", "context": {"a": 1}}
    value = EventEncoder(settings).encode_event(fields).value
    assert list(make_event_decoder(settings)(value, 0)) == [Event("1", "view", 1798884000, '{"a":1}', user_id="7")]


@pytest.mark.parametrize(("ids", "expected_key"), [({"session_id": 0, "user_id": "u"}, "0"), ({"user_id": 7}, "7")])
def test_record_key_is_session_id_or_else_user_id(ids, expected_key):
    assert EventEncoder(Settings()).encode_event({"item_id": 1} | ids).key == expected_key


def test_encoder_omits_missing_timestamp():
    value = EventEncoder(Settings()).encode_event({"item_id": 1, "user_id": 7}).value
    assert json.loads(value) == {"item_id": "1", "event_type": "view", "user_id": "7"}


def test_encoder_rejects_invalid_event():
    with pytest.raises(BadEvent, match="neither session_id nor user_id"):
        EventEncoder(Settings()).encode_event({"item_id": 1})

import msgspec
import pytest

from nextpick.config.settings import Settings
from nextpick.records.codecs import EventEncoder, make_event_decoder
from nextpick.records.events import BadEvent, Event, validate_event_fields

PURCHASE = {"item_id": "i", "user_id": "u", "event_type": "purchase", "timestamp": 5}


@pytest.mark.parametrize("wire_format", ["json", "msgpack"])
def test_order_fields_survive_encoding(wire_format):
    settings = Settings(format=wire_format)
    fields = PURCHASE | {"recommendation_id": "r", "order_id": 17, "quantity": -2, "value": "-9.5"}
    [event] = make_event_decoder(settings)(EventEncoder(settings).encode_event(fields).value, 0)
    assert (event.recommendation_id, event.order_id, event.quantity, event.value) == ("r", "17", -2, -9.5)


@pytest.mark.parametrize("value", ["free", float("nan"), 1e16, 10**400, True, {"amount": 1}])
def test_order_line_with_unreadable_value_is_rejected(value):
    with pytest.raises(BadEvent, match=r"value is .*; it must be a number"):
        validate_event_fields(PURCHASE | {"value": value})


def test_unreadable_value_of_view_is_ignored():
    assert validate_event_fields({"item_id": "i", "user_id": "u", "value": "red"}).value is None


def test_placeholder_order_and_recommendation_ids_are_absent():
    event = validate_event_fields(PURCHASE | {"order_id": "(not set)", "recommendation_id": "undefined"})
    assert (event.order_id, event.recommendation_id) == (None, None)


@pytest.mark.parametrize("name", ["order_id", "recommendation_id"])
def test_overlong_id_is_rejected(name):
    with pytest.raises(BadEvent, match=f"{name} must have at most 1024"):
        validate_event_fields(PURCHASE | {name: "x" * 1025})


def test_event_forwarded_by_earlier_version_decodes():
    fields = ["i", "view", 5.0, None, "e", "s", "u", 4.0]
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(fields), type=Event) == Event(*fields)

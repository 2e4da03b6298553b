import pytest

from nextpick.records.events import BadEvent, validate_event_fields
from nextpick.serving.requests import RecommendationRequest

NIL_UUID = "00000000-0000-0000-0000-000000000000"
SERIALIZED_NULLS = [NIL_UUID, "null", "NULL", "nUll", "undefined", "None", "NaN", "(not set)", "[object Object]"]


@pytest.mark.parametrize("placeholder", [*SERIALIZED_NULLS, "NONE", "N/A"])
@pytest.mark.parametrize("field_name", ["user_id", "session_id", "event_id"])
def test_placeholder_id_is_absent(field_name, placeholder):
    event = validate_event_fields({"item_id": "i", "session_id": "s", "user_id": "u", field_name: placeholder})
    assert getattr(event, field_name) is None


@pytest.mark.parametrize("placeholder", SERIALIZED_NULLS)
def test_placeholder_item_id_is_rejected(placeholder):
    with pytest.raises(BadEvent, match="item_id is the placeholder"):
        validate_event_fields({"item_id": placeholder, "session_id": "s"})


@pytest.mark.parametrize("item_id", ["NA", "NAN", "unknown", "guest", "0", "null-modem"])
def test_plausible_item_id_is_kept(item_id):
    assert validate_event_fields({"item_id": item_id, "session_id": "s"}).item_id == item_id


@pytest.mark.parametrize("user_id", ["Anonymous", "guest", "UNKNOWN"])
def test_logged_out_user_is_absent(user_id):
    assert validate_event_fields({"item_id": "i", "session_id": "s", "user_id": user_id}).user_id is None


@pytest.mark.parametrize("user_id", [*SERIALIZED_NULLS, "guest"])
def test_placeholder_user_of_request_is_absent(user_id):
    assert RecommendationRequest(session_id="s", user_id=user_id).user_id is None


def test_zero_is_a_user_id():
    assert validate_event_fields({"item_id": "i", "user_id": 0}).user_id == "0"

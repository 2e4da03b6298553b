from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.records.events import MAX_RECORD_BYTES, BadEvent
from nextpick.records.impressions import (
    REPORTED_FIELDS,
    Impression,
    decode_impression,
    encode_reported_impression,
    encode_served_impression,
)

FIELDS = {"recommendation_id": "r", "placement": "home"}


def test_reported_impression_is_normalized():
    fields = {"items": (1, "b"), "session_id": 7, "user_id": "guest", "market": "DE"}
    record = encode_reported_impression(FIELDS | fields | {"timestamp": datetime.fromtimestamp(60, UTC)})
    assert decode_impression(record.value) == Impression("r", "home", ["1", "b"], "7", market="de", timestamp=60)


def test_missing_timestamp_is_record_time():
    assert decode_impression(encode_reported_impression(FIELDS).value, 5.0).timestamp == 5


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"recommendation_id": "undefined"}, "recommendation_id is 'undefined'"),
        ({"placement": ""}, "placement is empty"),
        ({"items": ["i"] * 1001}, "length <= 1000"),
        ({"timestamp": "yesterday"}, "timestamp 'yesterday'"),
        ({"exposure": {}}, "unknown field 'exposure'"),
    ],
)
def test_invalid_report_is_rejected(fields, message):
    with pytest.raises(BadEvent, match=message):
        encode_reported_impression(FIELDS | fields)


def test_oversized_served_impression_keeps_top_ranked_items():
    items = [f"{index:01000}" for index in range(1000)]
    value = encode_served_impression(Impression("r", "home", items))
    assert len(value) <= MAX_RECORD_BYTES
    assert decode_impression(value).items == items[:250]


@given(st.dictionaries(st.sampled_from(REPORTED_FIELDS), st.none() | st.integers() | st.floats() | st.text()))
def test_any_record_is_rejected_or_normalized(fields):
    try:
        impression = decode_impression(msgspec.json.encode(FIELDS | fields), 5.0)
    except BadEvent:
        return
    assert decode_impression(msgspec.json.encode(impression), 5.0) == impression
    assert isinstance(impression.timestamp, float)

"""The impression record: one list that was shown in a placement. The impressions topic is always JSON."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from nextpick.records.events import (
    MAX_ID_LENGTH,
    MAX_ITEMS_PER_RECORD,
    MAX_RECORD_BYTES,
    NO_TIMESTAMP,
    BadEvent,
    EpochSeconds,
    Id,
    KeyedRecord,
    check_size,
    make_record_parser,
    parse_timestamp,
)
from nextpick.records.markets import normalize_market
from nextpick.records.placeholders import PLACEHOLDER_USER_IDS, normalize_id

MAX_PLACEMENT_LENGTH = 100

Unit = Literal["user", "session"]
_NO_NUL = r"^[^\x00]*$"
Text = Annotated[str, Meta(max_length=MAX_ID_LENGTH, pattern=_NO_NUL)]


class Exposure(msgspec.Struct, frozen=True, gc=False):
    """The variant that a worker assigned to the user or session of an impression."""

    experiment: Text
    variant: Text
    unit: Unit  # which of the impression's ids was assigned
    split: Text  # a JSON object from variant to percent, the control first
    definition_id: Text  # a hash of the experiment's settings
    applied_time: EpochSeconds  # when the worker began to use these settings


class Impression(msgspec.Struct, gc=False, omit_defaults=True):
    """One list that was shown. `decode_impression` converts its ids to strings and its timestamp to seconds."""

    recommendation_id: Annotated[Text | int, Meta(description="The `id` of the recommendation that was shown.")]
    placement: Annotated[str, Meta(max_length=MAX_PLACEMENT_LENGTH, pattern=_NO_NUL, description="Where it was shown.")]
    items: Annotated[list[Id | int], Meta(max_length=MAX_ITEMS_PER_RECORD, description="The items shown.")] = []
    session_id: Text | int | None = None
    user_id: Text | int | None = None
    feed: Text | None = None
    release: Text | None = None
    market: Text | None = None
    timestamp: Annotated[Any, Meta(description="RFC 3339, or epoch s, ms, µs or ns.")] = None
    exposure: Annotated[Exposure | None, Meta(description="Set only by workers.")] = None


REPORTED_FIELDS = tuple(name for name in Impression.__struct_fields__ if name != "exposure")

_parse_record = make_record_parser("json", Impression)


def decode_impression(value: bytes | None, record_time: float = NO_TIMESTAMP) -> Impression:
    """Parse and validate a record, or raise `BadEvent`. `record_time` replaces a missing timestamp."""
    impression = _parse_record(value)
    if (recommendation_id := normalize_id(impression.recommendation_id)) is None:
        raise BadEvent(f"recommendation_id is {impression.recommendation_id!r}; expected the id of a recommendation")
    if not impression.placement:
        raise BadEvent("placement is empty")
    impression.recommendation_id, impression.items = recommendation_id, list(map(str, impression.items))
    impression.session_id, impression.market = normalize_id(impression.session_id), normalize_market(impression.market)
    impression.user_id = None if impression.user_id in PLACEHOLDER_USER_IDS else normalize_id(impression.user_id)
    if impression.timestamp in (None, ""):
        impression.timestamp = record_time if record_time >= 0 else None
    else:
        impression.timestamp = parse_timestamp(impression.timestamp)
    return impression


def encode_reported_impression(fields: Mapping[str, Any]) -> KeyedRecord:
    """Validate and encode an impression that an application reports. Raises `BadEvent`."""
    for name in fields.keys() - REPORTED_FIELDS:
        raise BadEvent(f"unknown field {str(name)[:40]!r}; expected one of {', '.join(REPORTED_FIELDS)}")
    try:
        value = msgspec.json.encode(dict(fields))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise BadEvent(str(error)) from None
    impression = decode_impression(value)
    return KeyedRecord(str(impression.recommendation_id), check_size(msgspec.json.encode(impression)))


def encode_served_impression(impression: Impression) -> bytes:
    """Encode a worker's impression. If it exceeds MAX_RECORD_BYTES, only the top-ranked items are kept."""
    while len(value := msgspec.json.encode(impression)) > MAX_RECORD_BYTES and impression.items:
        impression.items = impression.items[: len(impression.items) // 2]
    return value

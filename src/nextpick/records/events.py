"""The event and recommendation records, and the validation of events."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from math import isfinite
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from nextpick.records.placeholders import PLACEHOLDER_IDS, PLACEHOLDER_ITEM_IDS, PLACEHOLDER_USER_IDS, normalize_id

MAX_RECORD_BYTES = 256 * 1024
MAX_ID_LENGTH = 1024
MAX_CONTEXT_LENGTH = 2048
MAX_DEPTH = 128
MAX_ITEMS_PER_RECORD = 1000
MAX_EPOCH_SECONDS = 1e11  # The year 5138, exclusive. Each further factor of 1,000 indicates a finer time unit.
NO_TIMESTAMP = -1.0
DEFAULT_EVENT_TYPE = "view"
# MAX_ID_LENGTH applies to these.
ID_FIELDS = "item_id", "session_id", "user_id", "event_id", "event_type", "recommendation_id", "order_id"
MAX_AMOUNT = 1e15  # of the magnitude of `quantity` and `value`, so that their sums and squares stay finite
AMOUNT_FORMAT = f"a number between -{MAX_AMOUNT:g} and {MAX_AMOUNT:g}"
# An event of one of these types, or with an `order_id`, is an order line.
ORDER_EVENT_TYPES = "purchase", "refund", "return"

WireFormat = Literal["json", "msgpack", "avro"]
# msgspec checks these limits when it decodes an `Event`, and not when one is constructed.
Id = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH)]
ContextText = Annotated[str, msgspec.Meta(max_length=MAX_CONTEXT_LENGTH)]
EpochSeconds = Annotated[float, msgspec.Meta(ge=0, lt=MAX_EPOCH_SECONDS)]

_SCALAR_TYPES = str, int, float
_DEPTH_ERROR = f"the record is nested more than {MAX_DEPTH} levels deep"
_MSGPACK_CONTAINER_MARKERS = bytes([*range(0x80, 0xA0), *range(0xDC, 0xE0)])


def make_session_key(session_id: str | None, user_id: str | None) -> str:
    """Return the key of a session's state. Ids contain no NUL, so a user id cannot collide with a session id."""
    return session_id or f"\0{user_id}"


class Event(msgspec.Struct, gc=False, array_like=True):
    """A validated event. `context` is a serialized JSON object. The field order is a stored format."""

    item_id: Id
    event_type: Id
    timestamp: EpochSeconds
    context: ContextText | None = None
    event_id: Id | None = None
    session_id: Id | None = None
    user_id: Id | None = None
    rating: float | None = None
    recommendation_id: Id | None = None
    order_id: Id | None = None
    quantity: float | None = None
    value: float | None = None  # the revenue of the whole line, with the sign that its producer gave it

    @property
    def is_order_line(self) -> bool:
        return self.order_id is not None or self.event_type in ORDER_EVENT_TYPES

    @property
    def partition_key(self) -> str:
        return self.session_id or self.user_id or ""

    @property
    def session_key(self) -> str:
        return make_session_key(self.session_id, self.user_id)


EVENT_FIELDS = Event.__struct_fields__


class RawEvent(msgspec.Struct, gc=False):
    """An event as its producer wrote it, before validation."""

    item_id: str | int
    session_id: str | int | None = None
    user_id: str | int | None = None
    event_id: str | int | None = None
    event_type: str | None = None
    timestamp: Any = None
    rating: float | None = None
    context: dict[str, Any] | None = None
    recommendation_id: str | int | None = None
    order_id: str | int | None = None
    quantity: Any = None
    value: Any = None


class Recommendation(msgspec.Struct, gc=False):
    id: str
    session_id: str | None
    user_id: str | None
    event_id: str | None
    feed: str
    session_length: int
    items: list[str]
    scores: list[float]
    model: str
    release: str | None
    timestamp: datetime


class KeyedRecord(NamedTuple):
    key: str
    value: bytes | None  # None is a tombstone


class BadEvent(ValueError):
    """The record is invalid. The message becomes the reason of its dead letter."""


class MissingIdError(BadEvent):
    """The event has no item, or neither a session nor a user. Trackers send such events in normal operation."""

    def __init__(self, message: str, *, lacks_item: bool, has_placeholder: bool) -> None:
        super().__init__(message)
        self.lacks_item, self.has_placeholder = lacks_item, has_placeholder


def make_record_parser[T](wire_format: WireFormat, record_type: type[T]) -> Callable[[bytes | None], T]:
    """Return a parser from JSON or msgpack to `record_type` that enforces MAX_RECORD_BYTES and MAX_DEPTH."""
    is_json = wire_format == "json"
    codec = msgspec.json if is_json else msgspec.msgpack
    decode = codec.Decoder(record_type, strict=False).decode
    max_unchecked_bytes = MAX_DEPTH * 2 if is_json else MAX_DEPTH

    def parse_record(value: bytes | None) -> T:
        try:
            # Measuring the depth needs a second decode. Few records have enough bytes, and enough bytes that could
            # open a container, to exceed MAX_DEPTH.
            if not value or len(value) > max_unchecked_bytes:
                value = check_size(value)
                if is_json:
                    without_markers = value.replace(b"{", b"").replace(b"[", b"")
                else:
                    without_markers = value.translate(None, _MSGPACK_CONTAINER_MARKERS)
                if len(value) - len(without_markers) > MAX_DEPTH:
                    check_depth(codec.decode(value))
            return decode(value)
        except RecursionError:
            raise BadEvent(_DEPTH_ERROR) from None
        except (msgspec.DecodeError, ValueError, OverflowError) as error:
            raise BadEvent(str(error)[:200]) from None

    return parse_record


def parse_json(text: str, value_type: Any = Any) -> Any:
    """Parse a line or cell of a file. MAX_DEPTH applies to it, but MAX_RECORD_BYTES does not."""
    try:
        value = msgspec.json.decode(text, type=value_type)
    except RecursionError:
        raise BadEvent(_DEPTH_ERROR) from None
    if len(text) > MAX_DEPTH * 2 and text.count("{") + text.count("[") > MAX_DEPTH:
        check_depth(value)
    return value


def check_size(value: bytes | None) -> bytes:
    if not value:
        raise BadEvent("the record is empty")
    if len(value) > MAX_RECORD_BYTES:
        raise BadEvent(f"the record has {len(value)} bytes; the limit is {MAX_RECORD_BYTES}")
    return value


def check_depth(record: object) -> None:
    level = [record]
    for _ in range(MAX_DEPTH + 1):
        if not (containers := [value for value in level if isinstance(value, dict | list)]):
            return
        level = [child for value in containers for child in (value.values() if isinstance(value, dict) else value)]
    raise BadEvent(_DEPTH_ERROR)


def validate_event(raw: RawEvent, record_time: float) -> Event:
    """Normalize `raw`, or raise `BadEvent`. `record_time`, in epoch seconds, replaces a missing timestamp."""
    item_id, session_id, user_id, event_id = str(raw.item_id), raw.session_id, raw.user_id, raw.event_id
    # Nearly every event passes this one check of all ids, and so skips the check of each.
    joined_ids = f"{item_id}{session_id or ''}{user_id or ''}{event_id or ''}{raw.event_type or ''}"
    if len(joined_ids) > MAX_ID_LENGTH or "\0" in joined_ids:
        check_ids(raw, ID_FIELDS)
    # `normalize_id` is inlined, because this function runs for every event.
    session_id = None if session_id is None or session_id in PLACEHOLDER_IDS else str(session_id)
    user_id = None if user_id is None or user_id in PLACEHOLDER_USER_IDS else str(user_id)
    if item_id in PLACEHOLDER_ITEM_IDS:
        message = f"item_id is the placeholder {item_id!r}" if item_id else "item_id is empty"
        raise MissingIdError(message, lacks_item=True, has_placeholder=bool(item_id))
    if session_id is None and user_id is None:
        placeholder = raw.session_id or raw.user_id
        message = "the event has neither session_id nor user_id"
        message += f"; {placeholder!r} is a placeholder" if placeholder else ""
        raise MissingIdError(message, lacks_item=False, has_placeholder=bool(placeholder))
    if raw.rating is not None and not isfinite(raw.rating):
        raise BadEvent(f"rating is {raw.rating}; it must be a finite number")
    event = Event(
        item_id,
        raw.event_type or DEFAULT_EVENT_TYPE,
        record_time if raw.timestamp is None or raw.timestamp == "" else parse_timestamp(raw.timestamp),
        serialize_context(raw.context) if raw.context else None,
        None if event_id is None or event_id in PLACEHOLDER_IDS else str(event_id),
        session_id,
        user_id,
        raw.rating,
    )
    if not (raw.recommendation_id is raw.order_id is raw.quantity is raw.value is None):
        check_ids(raw, ("recommendation_id", "order_id"))
        event.recommendation_id, event.order_id = normalize_id(raw.recommendation_id), normalize_id(raw.order_id)
        event.quantity = parse_amount("quantity", raw.quantity, event.is_order_line)
        event.value = parse_amount("value", raw.value, event.is_order_line)
    return event


def check_ids(record: object, field_names: Iterable[str]) -> None:
    for name in field_names:
        if len(text := str(getattr(record, name))) > MAX_ID_LENGTH or "\0" in text:
            raise BadEvent(f"{name} must have at most {MAX_ID_LENGTH} characters and no NUL")


def parse_amount(field_name: str, amount: Any, is_order_line: bool) -> float | None:
    """Convert a number or a numeric string. Anything else is an error in an order line, and otherwise is ignored.

    Trackers use the names `value` and `quantity` for other purposes in events that have no revenue.
    """
    if amount is None or amount == "":
        return None
    if type(amount) in _SCALAR_TYPES:
        with suppress(ValueError, OverflowError):
            if abs(number := float(amount)) <= MAX_AMOUNT:
                return number
    if is_order_line:
        raise BadEvent(f"{field_name} is {str(amount)[:40]!r}; it must be {AMOUNT_FORMAT}")
    return None


def validate_event_fields(fields: Mapping[str, Any], record_time: float = NO_TIMESTAMP) -> Event:
    """Like `validate_event`, for a mapping from field name to value. Unknown names are ignored."""
    try:
        return validate_event(msgspec.convert(fields, RawEvent, strict=False), record_time)
    except BadEvent:
        raise
    except (ValueError, OverflowError) as error:
        if isinstance(fields, Mapping) and fields.get("item_id") is None:
            raise MissingIdError("the event has no item_id", lacks_item=True, has_placeholder=False) from None
        raise BadEvent(str(error)[:200]) from None


def to_wire_fields(event: Event) -> dict[str, Any]:
    """Return the fields of `event` as a producer writes them, omitting null fields and a negative timestamp."""
    fields = msgspec.structs.asdict(event)
    fields["timestamp"] = event.timestamp if event.timestamp >= 0 else None
    fields["context"] = event.context and msgspec.json.decode(event.context)
    return {name: value for name, value in fields.items() if value is not None}


def parse_context(context: str | None) -> list[tuple[str, str]]:
    """Return the (field, value) pairs of an event's `context`. Values are strings, so 18 equals "18"."""
    fields = msgspec.json.decode(context) if context else {}
    return [
        (name, value if isinstance(value, str) else msgspec.json.encode(value).decode())
        for name, value in fields.items()
        if isinstance(value, _SCALAR_TYPES)
    ]


def serialize_context(context: dict[str, Any]) -> str:
    """Return the scalar fields of `context` as JSON. Nested and null values are dropped."""
    scalars = {name: value for name, value in context.items() if isinstance(value, _SCALAR_TYPES)}
    text = msgspec.json.encode(scalars).decode()
    if len(text) > MAX_CONTEXT_LENGTH:
        raise BadEvent(f"context has {len(text)} characters; the limit is {MAX_CONTEXT_LENGTH}")
    return text


def convert_record_time(timestamp_ms: int | None) -> float:
    """Convert a Kafka record's timestamp to epoch seconds. The result is negative if the record has no timestamp.

    Brokers accept any number, so a producer may have written microseconds or nanoseconds.
    """
    seconds = NO_TIMESTAMP if timestamp_ms is None else timestamp_ms / 1000
    return seconds if seconds < MAX_EPOCH_SECONDS else parse_timestamp(seconds)


def parse_timestamp(value: Any) -> float:
    """Convert RFC 3339, a datetime, or epoch s, ms, µs or ns to epoch seconds. A time with no zone is UTC."""
    value_type, seconds = type(value), NO_TIMESTAMP
    try:
        if value_type is float or value_type is int or (value_type is str and value.replace(".", "", 1).isdigit()):
            seconds = float(value)
            for _ in range(3):
                if seconds < MAX_EPOCH_SECONDS:
                    break
                seconds /= 1000
        elif value_type is str or isinstance(value, datetime):
            parsed = datetime.fromisoformat(value.upper().removesuffix(" UTC")) if value_type is str else value
            seconds = (parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)).timestamp()
    except ValueError, OverflowError:
        pass
    if 0 <= seconds < MAX_EPOCH_SECONDS:
        return seconds
    raise BadEvent(f"timestamp {str(value)[:40]!r} is not RFC 3339 or epoch time, from 1970 on")

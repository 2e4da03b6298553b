"""Decodes and encodes the records of the events topic, in the configured wire format and mapping."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from nextpick.records import events
from nextpick.records.codec_settings import CodecSettings
from nextpick.records.events import (
    MAX_ITEMS_PER_RECORD,
    BadEvent,
    Event,
    KeyedRecord,
    MissingIdError,
    RawEvent,
    validate_event,
)
from nextpick.records.framing import Headers, strip_json_framing
from nextpick.records.mapping import LINE_COUNT, UNIT_PRICE, EventMapping, FieldExtractor
from nextpick.utils.threads import run_in_thread

if TYPE_CHECKING:
    from nextpick.records.avro import AvroCodec


class EventDecoder(Protocol):
    def __call__(self, value: bytes | None, record_time: float, headers: Headers = ()) -> Sequence[Event]: ...


def make_event_decoder(settings: CodecSettings, on_ignored: Callable[[str], object] = lambda _: None) -> EventDecoder:
    """Return a function from a record's value, Kafka timestamp in epoch seconds and headers to its events.

    It raises `BadEvent` for a record that can never be decoded, and `NextpickError` if the schema registry fails.
    It drops each event whose type the mapping ignores, and passes that type to `on_ignored`. An event that is
    skipped for a missing id is passed as `TYPE without ids`.
    """
    if settings.format != "avro" and settings.mapping == EventMapping():
        parse_raw_event = events.make_record_parser(settings.format, RawEvent)

        def decode_unmapped(value: bytes | None, record_time: float, headers: Headers = ()) -> tuple[Event]:
            try:
                raw_event = parse_raw_event(value)
            except BadEvent as error:
                raw_event = _parse_framed_json(parse_raw_event, value, settings.format, error)
            return (validate_event(raw_event, record_time),)

        return decode_unmapped

    avro_codec = _create_avro_codec(settings) if settings.format == "avro" else None
    parse_object = events.make_record_parser(settings.format, dict[str, Any])
    extractor, map_event_type = FieldExtractor.from_sources(settings.mapping.fields), settings.mapping.map_event_type

    def decode_mapped(value: bytes | None, record_time: float, headers: Headers = ()) -> list[Event]:
        try:
            record = parse_object(value) if avro_codec is None else avro_codec.decode_record(value, headers)
        except BadEvent as error:
            record = _parse_framed_json(parse_object, value, settings.format, error)
        field_sets = extractor.extract_fields(record)
        if len(field_sets) > MAX_ITEMS_PER_RECORD:
            raise BadEvent(f"the record holds {len(field_sets)} items; the limit is {MAX_ITEMS_PER_RECORD}")
        decoded_events = []
        for fields in field_sets:
            if type(source_type := fields.get("event_type", "")) not in (str, int):
                raise BadEvent(f"event_type must be a string or an integer, not {str(source_type)[:40]}")
            if not (event_type := map_event_type(str(source_type))):
                on_ignored(str(source_type))
                continue
            try:
                event = events.validate_event_fields(fields | {"event_type": event_type}, record_time)
                event.value = _compute_line_value(event, fields)
                decoded_events.append(event)
            except MissingIdError as error:
                # A placeholder in one line of an order must not discard its other lines.
                is_placeholder_line = error.lacks_item and error.has_placeholder and len(field_sets) > 1
                if not (settings.mapping.skip_missing_ids or is_placeholder_line):
                    raise
                on_ignored(f"{source_type or event_type} without ids")
        return decoded_events

    return decode_mapped


class EventEncoder:
    """Builds the records of the events topic, for the client, `nextpick send` and the HTTP intake."""

    def __init__(self, settings: CodecSettings) -> None:
        self._is_avro = settings.format == "avro"
        encode = (msgspec.json if settings.format == "json" else msgspec.msgpack).encode
        # It takes fields as `to_wire_fields` returns them, and does not validate them.
        self.encode_fields = _create_avro_codec(settings).encode_fields if self._is_avro else encode

    def encode_event(self, fields: Mapping[str, Any]) -> KeyedRecord:
        """Validate and encode `fields`. A missing timestamp stays missing, so that consumers use the record's.

        Raises `BadEvent` for invalid fields, and `NextpickError` if the schema registry fails.
        """
        return self.encode_validated_event(events.validate_event_fields(fields))

    def encode_validated_event(self, event: Event) -> KeyedRecord:
        return KeyedRecord(event.partition_key, self.encode_fields(events.to_wire_fields(event)))

    async def run_encoding[T](self, encode: Callable[[], T]) -> T:
        """Call `encode`, which uses this encoder. Avro runs in a thread, because it may block on the registry."""
        return await run_in_thread(encode) if self._is_avro else encode()


def _compute_line_value(event: Event, fields: Mapping[str, Any]) -> float | None:
    """Return the event's equal part of its order's `value`, or else its unit price times its quantity."""
    if event.value is not None:
        return event.value / int(fields.get(LINE_COUNT, 1))
    if not event.is_order_line or (price := events.parse_amount(UNIT_PRICE, fields.get(UNIT_PRICE), True)) is None:
        return None
    return events.parse_amount("value", price * (1 if event.quantity is None else event.quantity), True)


def _create_avro_codec(settings: CodecSettings) -> AvroCodec:
    from nextpick.records.avro import AvroCodec  # Imported late, because the registry client is slow to import.

    return AvroCodec(settings)


def _parse_framed_json[T](parse: Callable[[bytes], T], value: bytes | None, wire_format: str, error: BadEvent) -> T:
    """Parse a `value` from Confluent's JSON Schema serializer, or raise `error` if it is not one.

    This runs only after a plain parse has failed with `error`, so that unframed records have no extra cost.
    """
    if wire_format != "json" or (payload := strip_json_framing(value)) is None:
        raise error
    return parse(payload)

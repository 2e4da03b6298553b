"""Decodes and encodes records whose schema is in a Confluent-compatible registry."""

import io
import json
import time
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import fastavro
from confluent_kafka.schema_registry import Schema

from nextpick.records.avro_schemas import make_avro_reader
from nextpick.records.codec_settings import CodecSettings
from nextpick.records.events import BadEvent, check_size, make_record_parser
from nextpick.records.framing import Headers, SchemaId, split_schema_id
from nextpick.records.registry_client import RegistryClient

FAILURE_CACHE_TTL_SECONDS = 10  # Failed lookups are cached, so that each invalid record does not cause a request.
FAILURE_CACHE_SIZE = 10_000

_OPTIONAL_FIELDS = {
    **dict.fromkeys(["session_id", "user_id", "event_id", "event_type"], "string"),
    **dict.fromkeys(["timestamp", "rating"], "double"),
    "context": {"type": "map", "values": ["boolean", "long", "double", "string"]},
    **dict.fromkeys(["recommendation_id", "order_id"], "string"),
    **dict.fromkeys(["quantity", "value"], "double"),
}
EVENT_SCHEMA: dict[str, Any] = {
    "type": "record",
    "name": "nextpick.Event",
    "fields": [
        {"name": "item_id", "type": "string"},
        *({"name": name, "type": ["null", avro_type], "default": None} for name, avro_type in _OPTIONAL_FIELDS.items()),
    ],
}
_PARSED_EVENT_SCHEMA = fastavro.parse_schema(EVENT_SCHEMA)

PayloadReader = Callable[[bytes], dict[str, Any]]


class AvroCodec:
    def __init__(self, settings: CodecSettings) -> None:
        self._client = RegistryClient(settings)
        self._subject = f"{settings.events_topic_name}-value"
        self._readers: dict[tuple[SchemaId, str | None], PayloadReader] = {}
        self._failures: dict[tuple[SchemaId, str | None], tuple[float, str]] = {}

    def decode_record(self, value: bytes | None, headers: Headers = ()) -> dict[str, Any]:
        """Decode `value` with its writer's schema. Raises `BadEvent`, or `RegistryError` if a lookup fails."""
        schema_id, payload = split_schema_id(check_size(value), headers)
        if not isinstance(schema_id, int):
            return self._get_reader(schema_id, None)(payload)
        try:
            return self._get_reader(schema_id, self._subject)(payload)
        except BadEvent as error:
            # Each registry context numbers its schemas separately. The subject selects the topic's context, but
            # `encode_fields` and other producers may use the default one.
            try:
                reader = self._get_reader(schema_id, None)
            except BadEvent:
                raise error from None
            record = reader(payload)
            self._readers.setdefault((schema_id, self._subject), reader)
            return record

    def encode_fields(self, fields: Mapping[str, Any]) -> bytes:
        """Encode `fields`, a result of `to_wire_fields`, with EVENT_SCHEMA."""
        prefix, payload = self._schema_id_prefix, io.BytesIO()
        fastavro.schemaless_writer(payload, _PARSED_EVENT_SCHEMA, fields)
        return prefix + payload.getvalue()

    @cached_property
    def _schema_id_prefix(self) -> bytes:
        """Register EVENT_SCHEMA under its record name, because the topic's subject belongs to the topic's owner."""
        return b"\0" + self._client.register_schema(EVENT_SCHEMA["name"], json.dumps(EVENT_SCHEMA)).to_bytes(4)

    def _get_reader(self, schema_id: SchemaId, subject: str | None) -> PayloadReader:
        cache_key = schema_id, subject
        if reader := self._readers.get(cache_key):
            return reader
        expiry_time, reason = self._failures.get(cache_key, (0, ""))
        if time.monotonic() > expiry_time:
            try:
                schema = self._client.fetch_schema(schema_id, subject)
                return self._readers.setdefault(cache_key, self._make_reader(schema, schema_id))
            except BadEvent as error:
                reason = f"schema {schema_id} cannot be used: {error}"[:200]
            if len(self._failures) >= FAILURE_CACHE_SIZE:
                self._failures.clear()
            self._failures[cache_key] = time.monotonic() + FAILURE_CACHE_TTL_SECONDS, reason
        raise BadEvent(reason)

    def _make_reader(self, schema: Schema, schema_id: SchemaId) -> PayloadReader:
        match schema.schema_type or "AVRO":
            case "AVRO":
                definitions = [entry.schema_str or "" for entry in (*self._client.fetch_references(schema), schema)]
                return make_avro_reader(definitions, f"schema {schema_id}")
            case "JSON":
                return make_record_parser("json", dict[str, Any])
        raise BadEvent(f"its type is {schema.schema_type}; expected AVRO or JSON")

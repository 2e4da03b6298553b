"""Confluent's wire format: a magic byte and a schema id or GUID, before the payload or in a record header."""

from collections.abc import Sequence
from uuid import UUID

from nextpick.records.events import BadEvent

SCHEMA_ID_HEADER = "__value_schema_id"
MAX_SCHEMA_ID = 2**31 - 1  # Registries parse an id as a signed 32-bit integer.
_PREFIX_LENGTHS = {b"\0": 5, b"\1": 17}  # By magic byte: a 4-byte id or a 16-byte GUID follows it.

Headers = Sequence[tuple[str, bytes | None]]
SchemaId = int | UUID


def split_schema_id(value: bytes, headers: Headers) -> tuple[SchemaId, bytes]:
    """Return the schema id and the payload of a record. `SCHEMA_ID_HEADER` takes precedence over a prefix."""
    for name, header_value in reversed(headers):
        if name == SCHEMA_ID_HEADER and header_value:
            if len(header_value) != _PREFIX_LENGTHS.get(header_value[:1]):
                raise BadEvent(f"the header {SCHEMA_ID_HEADER} is not a magic byte and a schema id or GUID")
            return _parse_schema_id(header_value), value
    prefix_length = _PREFIX_LENGTHS.get(value[:1])
    if prefix_length is None or len(value) < prefix_length:
        raise BadEvent(
            f"the record does not start with a magic byte and a schema id, and has no header {SCHEMA_ID_HEADER}"
        )
    return _parse_schema_id(value[:prefix_length]), value[prefix_length:]


def strip_json_framing(value: bytes | None) -> bytes | None:
    """Return the JSON object that follows a schema id prefix, or None if `value` does not have that form."""
    if value and (prefix_length := _PREFIX_LENGTHS.get(value[:1])) and value.startswith(b"{", prefix_length):
        return value[prefix_length:]
    return None


def _parse_schema_id(prefix: bytes) -> SchemaId:
    if prefix[0]:
        return UUID(bytes=prefix[1:])
    if (schema_id := int.from_bytes(prefix[1:])) > MAX_SCHEMA_ID:
        raise BadEvent(f"the schema id is {schema_id}; the limit is {MAX_SCHEMA_ID}")
    return schema_id

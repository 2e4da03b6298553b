"""Turns a writer's Avro schema into a function that decodes untrusted data."""

import io
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import fastavro
import msgspec
from fastavro.read import LOGICAL_READERS

from nextpick.records.events import BadEvent, check_depth

MAX_DECIMAL_BYTES = 1024  # Converting a decimal takes quadratic time.
_LENIENT_PREFIX = "nextpick-"
_PRIMITIVE_TYPES = "null", "boolean", "int", "long", "float", "double", "bytes", "string"


def make_avro_reader(definitions: Sequence[str], schema_label: str) -> Callable[[bytes], dict[str, Any]]:
    """Return a decoder for the last JSON schema in `definitions`, which may use types from the earlier ones.

    Both this function and the decoder raise `BadEvent`. The decoder's messages name `schema_label`.
    """
    named_types: dict[str, Any] = {}
    try:
        *references, root = (_normalize_schema(json.loads(definition)) for definition in definitions)
        for reference in references:
            fastavro.parse_schema(reference, named_types)
        # fastavro keeps referenced types only with a top-level record. A one-field record adds no bytes.
        envelope = {"type": "record", "name": "NextpickEnvelope", "fields": [{"name": "value", "type": root}]}
        schema = fastavro.parse_schema(envelope, named_types)
        _compute_min_size(schema, named_types, ())
    except Exception as error:  # The exception type for a malformed schema depends on the malformed part.
        raise BadEvent(str(error)) from None

    def read_payload(payload: bytes) -> dict[str, Any]:
        stream = io.BytesIO(payload)
        try:
            record = msgspec.to_builtins(fastavro.schemaless_reader(stream, schema, None))["value"]
        except Exception as error:  # The exception type for corrupt data depends on the Avro type being read.
            raise BadEvent(f"the record does not match {schema_label}: {error!r}"[:200]) from None
        if not isinstance(record, dict) or stream.read(1):
            raise BadEvent(f"the record is not exactly one Avro record of {schema_label}")
        check_depth(record)
        return record

    return read_payload


def _normalize_schema(schema: Any) -> Any:
    """Return `schema` without field defaults and with lenient logical types.

    A registry stores defaults that fastavro rejects, and decoding with the writer's schema never uses them.
    """
    if isinstance(schema, list):
        return [_normalize_schema(branch) for branch in schema]
    if not isinstance(schema, dict):
        return schema
    match schema["type"]:
        case "record" | "error":
            fields = [{"name": field["name"], "type": _normalize_schema(field["type"])} for field in schema["fields"]]
            return schema | {"fields": fields}
        case "array":
            return schema | {"items": _normalize_schema(schema["items"])}
        case "map":
            return schema | {"values": _normalize_schema(schema["values"])}
        case type_name if type_name not in (*_PRIMITIVE_TYPES, "enum", "fixed"):
            return _normalize_schema(type_name)  # Java's parser allows {"type": NAME} for a named type.
    if "logicalType" in schema:
        return schema | {"logicalType": f"{_LENIENT_PREFIX}{schema['logicalType']}"}
    return schema


def _convert_leniently(convert: Callable[..., object], value: Any, writer_schema: Any, reader_schema: Any) -> object:
    """Convert a logical type's `value`, or return text if Python cannot represent it.

    Text is harmless in an unused field, and is rejected as a timestamp or a rating.
    """
    if not isinstance(value, bytes) or len(value) <= MAX_DECIMAL_BYTES:
        with suppress(ArithmeticError, KeyError, TypeError, ValueError):
            return convert(value, writer_schema, reader_schema)
    return value if isinstance(value, str) else f"out of range: {value!r:.40}"


# These have names of their own, so that other users of fastavro in this process keep the strict conversions.
LOGICAL_READERS.update(
    {
        name.replace("-", f"-{_LENIENT_PREFIX}", 1): partial(_convert_leniently, convert)
        for name, convert in LOGICAL_READERS.items()
    }
)


def _compute_min_size(schema: Any, named_types: dict[str, Any], ancestors: tuple[str, ...]) -> int:
    """Return a lower bound on the bytes of a datum of `schema`, which is 0 only if a datum can be empty.

    Raises `BadEvent` for a schema under which a few bytes could exhaust the stack or the memory.
    """
    if isinstance(schema, list):
        return 1 + min((_compute_min_size(branch, named_types, ancestors) for branch in schema), default=0)
    if isinstance(schema, str):
        if schema in ancestors:
            raise BadEvent(f"{schema} contains itself, so its nesting has no limit")
        if schema in named_types:
            return _compute_min_size(named_types[schema], named_types, ancestors)
        return int(schema != "null")
    match schema["type"]:
        case "record" | "error":
            ancestors = *ancestors, schema["name"]
            return sum(_compute_min_size(field["type"], named_types, ancestors) for field in schema["fields"])
        case "array" if not _compute_min_size(schema["items"], named_types, ancestors):
            raise BadEvent("it has an array of empty values, whose length has no limit")
        case "map":
            return 1 + _compute_min_size(schema["values"], named_types, ancestors)
        case "fixed":
            return int(schema["size"])
    return int(schema["type"] != "null")

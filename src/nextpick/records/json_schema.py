"""JSON Schemas of the records. `python -m nextpick.records.json_schema docs/schemas` writes them."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from nextpick.records.events import MAX_AMOUNT, MAX_ID_LENGTH, RawEvent, Recommendation
from nextpick.records.impressions import Impression
from nextpick.records.market_overrides import MAX_MARKETS
from nextpick.records.metadata import FIELD_TYPES, MAX_FIELDS, EntityType

Schema = dict[str, Any]

_ID_TYPE = Annotated[str, Meta(min_length=1, max_length=MAX_ID_LENGTH)] | int
_AMOUNT_TYPE = Annotated[float, Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)] | None
_TIMESTAMP_TYPE = Annotated[float, Meta(ge=0)] | str | None


def build_json_schemas() -> dict[str, Schema]:
    """Return each record's schema by name. They describe what producers should write; the parsers accept more."""
    schemas = {
        "event": _build_event_schema(),
        "recommendation": _build_struct_schema(Recommendation),
        "impression": _build_struct_schema(Impression),
        "item": _build_item_schema(),
        "user": _build_metadata_schema("user", ["friends"]),
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {name: dialect | schema | {"title": f"nextpick {name}"} for name, schema in schemas.items()}


def _build_struct_schema(struct_type: type) -> Schema:
    definitions = msgspec.json.schema(struct_type)["$defs"]
    schema = definitions.pop(struct_type.__name__)
    return schema | ({"$defs": definitions} if definitions else {})


def _build_event_schema() -> Schema:
    schema = _build_struct_schema(RawEvent)
    fields = schema["properties"]
    for name in "session_id", "user_id", "event_id", "event_type", "recommendation_id", "order_id":
        fields[name]["maxLength"] = MAX_ID_LENGTH
    fields["quantity"] = msgspec.json.schema(_AMOUNT_TYPE)
    fields["value"] = fields["quantity"] | {"description": "The revenue of the whole order line."}
    fields["item_id"] = msgspec.json.schema(_ID_TYPE)
    fields["timestamp"] = msgspec.json.schema(_TIMESTAMP_TYPE) | {"description": "RFC 3339, or epoch s, ms, µs or ns."}
    key_options = [{"required": [name], "properties": {name: fields["item_id"]}} for name in ("session_id", "user_id")]
    return schema | {"anyOf": key_options}


def _build_item_schema() -> Schema:
    schema = _build_metadata_schema("item", [name for name in FIELD_TYPES if name != "friends"])
    fields = schema["properties"]
    overrides = {"type": ["object", "null"], "properties": {name: fields[name] for name in ("available", "price")}}
    fields["group_id"] = msgspec.json.schema(_ID_TYPE | None) | {"description": "Shared by the variants of a product."}
    fields["markets"] = {
        "description": "As an object, the fields that differ in each market.",
        "additionalProperties": overrides,
        "maxProperties": MAX_MARKETS,
    }
    return schema


def _build_metadata_schema(entity_type: EntityType, field_names: list[str]) -> Schema:
    id_field = f"{entity_type}_id"
    field_types = {id_field: _ID_TYPE} | {name: FIELD_TYPES[name] | None for name in field_names}
    return {
        "description": f"The Kafka key is the {id_field}, which the value may then omit. Other fields are attributes.",
        "type": "object",
        "properties": {name: msgspec.json.schema(field_type) for name, field_type in field_types.items()},
        "maxProperties": MAX_FIELDS,
    }


if __name__ == "__main__":
    for record_name, record_schema in build_json_schemas().items():
        Path(sys.argv[1], f"{record_name}.json").write_text(json.dumps(record_schema, indent=2) + "\n")

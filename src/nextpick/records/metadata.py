"""Item and user metadata, from records of the `items` and `users` topics or from rows of a file."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, filterfalse, repeat
from math import isfinite
from types import NoneType
from typing import Any, Literal, NamedTuple

import msgspec

from nextpick.records.events import MAX_ID_LENGTH, BadEvent, make_record_parser
from nextpick.records.market_overrides import normalize_overrides
from nextpick.records.values import normalize_price, parse_availability, split_categories, split_list

EntityType = Literal["item", "user"]
# Values by field name. `item_id` or `user_id` is always present, and the fields of FIELD_TYPES have their types.
Metadata = dict[str, Any]

MAX_FIELDS = 256
FIELD_TYPES: dict[str, Any] = {
    "available": bool,
    **dict.fromkeys(["price", "lat", "lon"], float),
    "vector": list[float],
    **dict.fromkeys(["title", "text"], str | int | float),
    **dict.fromkeys(["categories", "tags", "friends"], list[str | int]),
}
LIST_FIELDS = "categories", "tags", "friends", "vector"
# The types that `_convert_field` returns for the other fields.
_SCALAR_TYPES = {"available": bool, "price": float, "lat": float, "lon": float, "title": str, "text": str}
_ALIASES = "availability", "item_group_id"  # the names that `_apply_field_aliases` reads
_parse_object = make_record_parser("json", dict[str, Any])


@dataclass
class SideFeatures:
    """The metadata that training uses, by item id and by user id."""

    items: dict[str, Metadata] = field(default_factory=dict)
    users: dict[str, Metadata] = field(default_factory=dict)


class MetadataRecord(NamedTuple):
    entity_id: str
    metadata: Metadata | None  # None for a tombstone


def validate_metadata(record: Mapping[str, Any], entity_type: EntityType, key: str | None = None) -> Metadata:
    """Return the non-empty fields of `record`, converted to FIELD_TYPES. The Kafka `key` supplies a missing id."""
    metadata = _select_fields(record, entity_type)
    _convert_id(metadata, f"{entity_type}_id", key)
    _convert_fields(metadata)
    if entity_type == "item":
        names = "".join(map(str, metadata))
        _apply_field_aliases(metadata, names.islower())
        if "markets" in names.lower():
            normalize_overrides(metadata, _validate_overrides)
    return metadata


def validate_items(records: Sequence[Mapping[str, Any]], keys: Sequence[str | None] | None = None) -> list[Metadata]:
    """Return `validate_metadata` of each of `records`, several times as fast. Raise `BadEvent` if any is invalid.

    Each step is tested on a whole column, and skipped if it would change no item.
    """
    items = list(map(dict, records))
    values = list(chain.from_iterable(map(dict.values, items)))
    if None in values or "" in values or max(map(len, items), default=0) > MAX_FIELDS:
        items = [_select_fields(item, "item") for item in items]
    ids = list_column(items, "item_id")
    has_string_ids = set(map(type, ids)) == {str} and max(map(len, ids)) <= MAX_ID_LENGTH
    if not has_string_ids or (keys is not None and keys != ids):
        for item, key in zip(items, keys or [None] * len(items), strict=True):
            _convert_id(item, "item_id", key)
    names = set[str]().union(*items)
    for name in names & FIELD_TYPES.keys():
        _convert_column(items, name)
    has_standard_case = all(str(name).lower() not in FIELD_TYPES for name in names - FIELD_TYPES.keys())
    if not has_standard_case or not names.isdisjoint(_ALIASES):
        for item in items:
            _apply_field_aliases(item, has_standard_case)
    if market_names := {name for name in names if "markets" in str(name).lower()}:
        for item in filterfalse(market_names.isdisjoint, items):
            normalize_overrides(item, _validate_overrides)
    return items


def parse_item_records(keys: Iterable[bytes | None], values: Iterable[bytes | None]) -> list[Metadata]:
    """Return the item of each record. Raise `BadEvent` if any is invalid or a tombstone."""
    return validate_items(list(map(_parse_object, values)), list(map(decode_key, keys)))


def list_column(items: Iterable[Metadata], name: str, default: Any = None) -> list[Any]:
    """Return the field `name` of each of `items`, or `default` where it is absent."""
    return list(map(dict.get, items, repeat(name), repeat(default)))


def decode_key(key: bytes | None) -> str | None:
    return key.decode(errors="replace") if key else None


def parse_metadata_record(key: bytes | None, value: bytes | None, entity_type: EntityType) -> MetadataRecord:
    entity_id = decode_key(key)
    if value:
        metadata = validate_metadata(_parse_object(value), entity_type, entity_id)
        return MetadataRecord(metadata[f"{entity_type}_id"], metadata)
    if not entity_id:
        raise BadEvent("the record has neither key nor value")
    if len(entity_id) > MAX_ID_LENGTH:
        raise BadEvent(f"the tombstone's key has {len(entity_id)} characters; the limit is {MAX_ID_LENGTH}")
    return MetadataRecord(entity_id, None)


def encode_metadata(metadata: Metadata) -> bytes:
    try:
        value = msgspec.json.encode(metadata)
    except (TypeError, UnicodeError, RecursionError) as error:
        raise BadEvent(str(error)[:200]) from None
    _parse_object(value)  # A record over a limit then fails at the producer, instead of becoming a dead letter.
    return value


def read_friend_ids(value: bytes | None) -> set[str]:
    """Return the friend ids in the user record `value`, even if `parse_metadata_record` rejects the record."""
    try:
        return set(map(str, _get_friend_list(_parse_object(value))))
    except BadEvent:
        return set()


def remove_friends(value: bytes, user_ids: Set[str]) -> bytes:
    """Return the user record `value` without `user_ids` in its friend list. Its other fields are not validated."""
    record = _parse_object(value)
    remaining_friends = [friend for friend in _get_friend_list(record) if str(friend) not in user_ids]
    return msgspec.json.encode(record | {"friends": remaining_friends})


def parse_number(value: object) -> float | None:
    """Return `value` as a finite float, or None. Strings such as "12.5" count, because CSV cells are strings."""
    try:
        number = float(value) if isinstance(value, str | int | float) else None
    except ValueError, OverflowError:
        return None
    return number if number is not None and isfinite(number) else None


def _get_friend_list(record: Mapping[str, Any]) -> list[Any]:
    if (friends := record.get("friends")) is None:
        return []
    return friends if isinstance(friends, list) else _convert_field("friends", friends)


def _select_fields(record: Mapping[str, Any], record_type: str) -> Metadata:
    if len(record) > MAX_FIELDS:
        raise BadEvent(f"the {record_type} has {len(record)} fields; the limit is {MAX_FIELDS}")
    return {name: value for name, value in record.items() if value is not None and value != ""}


def _convert_id(metadata: Metadata, id_field: str, key: str | None) -> None:
    entity_id = metadata.get(id_field, key)
    if type(entity_id) not in (str, int) or not 0 < len(str(entity_id)) <= MAX_ID_LENGTH:
        raise BadEvent(f"{id_field} must be a string or an integer of at most {MAX_ID_LENGTH} characters")
    metadata[id_field] = str(entity_id)
    if key and key != metadata[id_field]:
        raise BadEvent(f"the record's key is not its {id_field}, so compaction would keep the wrong record")


def _convert_column(items: Sequence[Metadata], name: str) -> None:
    column = list_column(items, name)
    types = set(map(type, column)) - {NoneType}
    if types == {list} and name != "vector" and set(map(type, chain.from_iterable(filter(None, column)))) <= {str}:
        convert: Callable[[Any], Any] = list.copy
    elif types == {_SCALAR_TYPES.get(name)} and (float not in types or isfinite(sum(filter(None, column)))):
        return
    else:
        convert = partial(_convert_field, name)
    for item, value in zip(items, column, strict=True):
        if value is not None:
            item[name] = convert(value)


def _convert_fields(metadata: Metadata) -> None:
    for name in metadata.keys() & FIELD_TYPES.keys():
        metadata[name] = _convert_field(name, metadata[name])


def _validate_overrides(fields: Metadata) -> Metadata:
    overrides = _select_fields(fields, "market")
    _convert_fields(overrides)
    _apply_field_aliases(overrides, has_lower_case_names=False)
    return overrides


def _apply_field_aliases(item: Metadata, has_lower_case_names: bool) -> None:
    """Set the standard fields that `item` has only in another letter case, or under Google Merchant's names."""
    if not has_lower_case_names:
        for name in list(item):
            if (field_name := str(name).lower()) in FIELD_TYPES and field_name not in item:
                with suppress(BadEvent):  # A value of another type remains an attribute.
                    item[field_name] = _convert_field(field_name, item[name])
                    del item[name]
    if "availability" in item and (is_available := parse_availability(item["availability"])) is not None:
        item.setdefault("available", is_available)
    if "item_group_id" in item:
        item.setdefault("group_id", item["item_group_id"])


def _convert_field(name: str, value: Any) -> Any:
    if name == "available":
        if (is_available := parse_availability(value)) is None:
            expected = "true, false, a quantity or a stock status such as in stock or sold out"
            raise BadEvent(f"available is invalid: expected {expected}, not {str(value)[:40]!r}")
        return is_available
    if isinstance(value, str):
        match name:
            case "title" | "text":
                return value
            case "categories":
                return split_categories(value)
            case "tags":
                return split_list(value, at_commas=True)
            case "price":
                if (price := parse_number(value := normalize_price(value))) is not None and "_" not in value:
                    return price
    elif type(value) is list and name in ("categories", "tags") and all(type(element) is str for element in value):
        return value.copy()
    if name in LIST_FIELDS and isinstance(value, tuple):
        value = list(value)
    elif name in LIST_FIELDS and not isinstance(value, list):
        value = split_list(str(value))
    try:
        value = msgspec.convert(value, FIELD_TYPES[name], strict=False)
    except msgspec.ValidationError as error:
        raise BadEvent(f"{name} is invalid: {error} in {str(value)[:40]!r}") from None
    if name in ("title", "text"):
        return str(value)
    if name in LIST_FIELDS and name != "vector":
        return list(map(str, value))
    if not all(map(isfinite, value if name == "vector" else [value])):
        raise BadEvent(f"{name} must be finite")
    return value

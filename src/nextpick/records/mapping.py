"""Maps records of another schema to events: the path of each field, and the name of each event type."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple, Self

import msgspec

from nextpick.records.events import DEFAULT_EVENT_TYPE, EVENT_FIELDS
from nextpick.records.placeholders import get_placeholders

CONTEXT_PREFIX = "context."
WILDCARD = "*"
# Not a field of events: an integer that is added to an epoch timestamp, to order the events that share it.
TIMESTAMP_OFFSET = "timestamp_offset"
# Not a field of events: multiplied by `quantity`, it gives the `value` of an order line that has none.
UNIT_PRICE = "unit_price"
# Set by the extractor: the number of items that share one `value`, which is then the total of their order.
LINE_COUNT = "line_count"
_MAPPABLE_FIELDS = *EVENT_FIELDS, TIMESTAMP_OFFSET, UNIT_PRICE
_UNSET_DIMENSION = "(not set)"  # Google Analytics writes this for a dimension without a value.

_INTEGER_PATTERN = re.compile(r"\d{1,19}")
_STEP_PATTERN = re.compile(r"([^.\[\]]+)|\[\]|\[([^\]=]+)=([^\]]*)\]|\[(\d+)\]")
_PATH_PATTERN = re.compile(r"[^.\[\]]+(\.[^.\[\]]+|\[(\d*|[^\]=]+=[^\]]*)\])*")


class KeyFilter(NamedTuple):
    """Selects the first element of a list whose `key` has this `value`."""

    key: str
    value: str


class JoinedPath(NamedTuple):
    """The only step of a path such as `date + time`. Its value is the values of `parts`, joined by spaces."""

    parts: tuple[FieldPath, ...]


# A step is an object key, a list index, a filter, a join, or None for every element of a list.
FieldPath = tuple[str | int | KeyFilter | JoinedPath | None, ...]


class _Projection(list[Any]):
    """The values of a path that passes through a list, one for each element."""


class EventMapping(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`fields` gives each field's source paths, `types` renames event types, and `ignore` lists those to drop.

    With `skip_missing_ids`, an event without an item, or without both a session and a user, is dropped like one of an
    ignored type instead of making its record a dead letter.
    """

    fields: dict[str, str] = {}
    types: dict[str, str] = {}
    ignore: list[str] = []
    skip_missing_ids: bool = False

    def __post_init__(self) -> None:
        for name in self.fields:
            if not is_event_field(name):
                raise ValueError(f"Cannot map {name!r}. Fields: {', '.join(_MAPPABLE_FIELDS)}, context.NAME")
        if not all(self.types.values()):
            raise ValueError("An event type cannot be renamed to an empty string. List it under `ignore`")

    def map_event_type(self, source_type: str | None) -> str | None:
        """Return the event type for a record's `source_type`, or None if that type is ignored."""
        source_type = source_type or DEFAULT_EVENT_TYPE
        if source_type in self.ignore:
            return None
        if source_type in self.types:
            return self.types[source_type]
        return None if WILDCARD in self.ignore and source_type not in self.types.values() else source_type


def is_event_field(name: str) -> bool:
    return name in _MAPPABLE_FIELDS or (name.startswith(CONTEXT_PREFIX) and name != CONTEXT_PREFIX)


def split_alternatives(source: str) -> list[str]:
    return [text.strip() for text in source.split("|") if text.strip()]


def split_joined_paths(text: str) -> list[str]:
    """Return the parts of `date + time`. A plus sign inside a filter's brackets does not separate parts."""
    return [part.strip() for part in re.split(r"\+(?![^\[]*\])", text)]


def parse_path(text: str) -> FieldPath:
    """Return the steps of a path such as `a.b[].c`. A `text` that is not a valid path is a single key."""
    if not _PATH_PATTERN.fullmatch(text):
        return (text,)
    return tuple(
        name or (KeyFilter(key, value) if key else int(index) if index else None)
        for name, key, value, index in _STEP_PATTERN.findall(text)
    )


class FieldExtractor:
    """Extracts event fields from nested records.

    The first of a field's `paths` that resolves to a value is used. An unmapped field is read under its own name.
    """

    def __init__(self, paths: Mapping[str, Sequence[FieldPath]]) -> None:
        self._paths = {name: paths[name] for name in paths if name not in EVENT_FIELDS or paths[name] != [(name,)]}
        self._unread_amounts = {name for name in ("quantity", "value") if name in paths and not paths[name]}

    @classmethod
    def from_sources(cls, sources: Mapping[str, str]) -> Self:
        def list_paths(source: str) -> list[FieldPath]:
            paths: list[FieldPath] = []
            for text in split_alternatives(source):
                # Each alternative is also tried as a single key, because the keys of flattened records contain dots.
                paths += [parse_path(text), (text,)]
                if len(parts := split_joined_paths(text)) > 1:
                    paths.append((JoinedPath(tuple(map(parse_path, parts))),))
            return [*dict.fromkeys(paths)]

        return cls({name: list_paths(source) for name, source in sources.items()})

    def extract_fields(self, record: Mapping[Any, Any]) -> list[dict[str, Any]]:
        """Return the fields of one event for each item in `record`."""
        native_values = {name: record[name] for name in EVENT_FIELDS if record.get(name) is not None}
        if not self._paths:
            return [native_values]
        values = {
            name: _resolve_alternatives(record, paths, get_placeholders(name)) for name, paths in self._paths.items()
        }
        if _is_native_record(record, values):
            if "item_id" not in values:  # The producer's own records look native too, so `value = ""` applies to them.
                native_values = {name: native_values[name] for name in native_values.keys() - self._unread_amounts}
            values = {name: values[name] for name in values if name.startswith(CONTEXT_PREFIX) or name == UNIT_PRICE}
        values = native_values | values
        item_indices = list(_iter_item_indices(values.get("item_id")))
        item_counts = Counter(indices[:depth] for indices in item_indices for depth in range(len(indices)))
        return [_select_item_fields(values, indices, item_counts) for indices in item_indices]


def resolve_path(value: Any, path: FieldPath) -> Any:
    """Return the value at `path`, or None. A path through a list gives a `_Projection` over its elements."""
    for depth, step in enumerate(path):
        if type(step) is JoinedPath:
            return _join_values([resolve_path(value, part) for part in step.parts])
        if isinstance(value, dict):
            value = value.get(step)
        elif not isinstance(value, list):
            return None
        elif isinstance(step, int):
            value = value[step] if step < len(value) else None
        elif isinstance(step, KeyFilter):
            value = next((e for e in value if isinstance(e, dict) and str(e.get(step.key)) == step.value), None)
        else:
            projection = _Projection(resolve_path(element, path[depth + (step is None) :]) for element in value)
            return projection if any(element is not None for element in projection) else None
    return None if value == "" else value


def _join_values(values: list[Any]) -> Any:
    if lengths := [len(value) for value in values if isinstance(value, _Projection)]:
        return _Projection(_join_values([_get_element(v, index) for v in values]) for index in range(max(lengths)))
    return " ".join(map(str, values)) if all(isinstance(value, str | int | float) for value in values) else None


def _is_native_record(record: Mapping[Any, Any], mapped_values: dict[str, Any]) -> bool:
    """Return whether `record` uses nextpick's field names. Such records may share a topic with the mapped ones."""
    if "item_id" in mapped_values:
        return mapped_values["item_id"] is None and record.get("item_id") is not None
    return all(mapped_values.get(name) is None for name in EVENT_FIELDS)


def _resolve_alternatives(record: Mapping[Any, Any], paths: Sequence[FieldPath], placeholders: Set[str]) -> Any:
    value = None
    for path in paths:
        value = _coalesce_values(value, resolve_path(record, path), placeholders)
        if not isinstance(value, _Projection) and not _is_missing(value, placeholders):
            break
    return value


def _is_missing(value: Any, placeholders: Set[str]) -> bool:
    return value is None or (type(value) is str and value in placeholders)


def _coalesce_values(value: Any, fallback: Any, placeholders: Set[str]) -> Any:
    if not isinstance(value, _Projection):
        return fallback if fallback is not None and _is_missing(value, placeholders) else value
    return _Projection(
        _coalesce_values(element, _get_element(fallback, index), placeholders) for index, element in enumerate(value)
    )


def _get_element(value: Any, index: int) -> Any:
    """Return element `index` of a projection. Any other `value` is broadcast to every index."""
    if isinstance(value, _Projection):
        return value[index] if index < len(value) else None
    return value


def _iter_item_indices(item_ids: Any) -> Iterator[tuple[int, ...]]:
    """Yield the position of each id in `item_ids`, as one index for each level of nested projections."""
    if isinstance(item_ids, _Projection):
        for index, element in enumerate(item_ids):
            yield from ((index, *inner_indices) for inner_indices in _iter_item_indices(element))
    else:
        yield ()


def _select_item_fields(
    values: dict[str, Any], item_indices: tuple[int, ...], item_counts: Mapping[tuple[int, ...], int]
) -> dict[str, Any]:
    """Return the fields of the item at `item_indices`. `item_counts` is the number of items below each index prefix."""
    fields: dict[str, Any] = {}
    for name, value in values.items():
        unused_indices = item_indices
        while unused_indices and isinstance(value, _Projection):
            value, unused_indices = _get_element(value, unused_indices[0]), unused_indices[1:]
        if name == "event_id" and any(unused_indices) and isinstance(value, str | int):
            # Items that shared an event id would be dropped as duplicates of the first.
            value = f"{value}#{'.'.join(map(str, unused_indices))}"
        if value is None:
            continue
        if name == "value" and unused_indices:
            fields[LINE_COUNT] = item_counts[item_indices[: -len(unused_indices)]]
        if not name.startswith(CONTEXT_PREFIX):
            fields[name] = value
        elif value != _UNSET_DIMENSION and isinstance(context := fields.get("context", {}), dict):
            fields["context"] = context | {name.removeprefix(CONTEXT_PREFIX): value}
    if TIMESTAMP_OFFSET in fields:
        offset, timestamp = str(fields.pop(TIMESTAMP_OFFSET)).removesuffix(".0"), str(fields.get("timestamp"))
        if _INTEGER_PATTERN.fullmatch(offset) and _INTEGER_PATTERN.fullmatch(timestamp):
            fields["timestamp"] = int(timestamp) + int(offset)
    return fields

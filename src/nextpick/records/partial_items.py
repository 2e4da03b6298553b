"""Partial item records, which inherit the fields that they lack from a release or from the file of `train --items`.

A writer cannot read that metadata, so a merge into an item that has no record writes a partial one. The record holds
all merges so far, so compaction loses nothing. A record without PARTIAL_HEADER is whole, and inherits nothing.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from nextpick.records.events import BadEvent, make_record_parser
from nextpick.records.item_updates import TOMBSTONE, ItemUpdates, merge_patches
from nextpick.records.metadata import Metadata, encode_metadata

PARTIAL_HEADER = "nextpick-partial"  # its value is a JSON merge patch that has null for each cleared field
NO_CLEARED_FIELDS = b"{}"

_parse_object = make_record_parser("json", dict[str, Any])


def get_partial_header(headers: Sequence[tuple[str, bytes]]) -> bytes | None:
    """Return the value of PARTIAL_HEADER, or None for a whole record."""
    for name, value in headers:
        if name == PARTIAL_HEADER:
            return value
    return None


@lru_cache(16)
def parse_cleared_fields(header: bytes | None) -> Metadata | None:
    """Return the cleared fields of `header`, or None for a whole record. Callers share the result."""
    try:
        return None if header is None else _collect_cleared_fields([_parse_object(header)])
    except BadEvent:
        return {}


def compute_partial_header(
    updates: ItemUpdates, key: bytes, stored_value: bytes | None, stored_header: bytes | None
) -> bytes | None:
    """Return PARTIAL_HEADER of `key` after `updates`, or None if its record is whole. Raise `BadEvent` if too large."""
    values = updates.values_by_key[key]
    header = NO_CLEARED_FIELDS if stored_value is None else stored_header
    if header is None or updates.replace or TOMBSTONE in (stored_value, values[-1]):
        return None
    if not (patches := [msgspec.json.decode(value) for value in values if b"null" in value]):
        return header
    return encode_metadata(_collect_cleared_fields([parse_cleared_fields(header) or {}, *patches]))


def inherit_fields(item: Metadata, cleared_fields: Metadata | None, base_item: Metadata | None) -> Metadata:
    """Return `item` merged into `base_item`, or `item` itself if it is whole (`cleared_fields` is None)."""
    if cleared_fields is None or not base_item:
        return item
    if base_item.keys() <= item.keys() and dict not in map(type, base_item.values()):
        return item
    return merge_patches(base_item, [cleared_fields, item])


def _collect_cleared_fields(patches: Iterable[Mapping[str, Any]]) -> Metadata:
    """Return the union of the nulls of `patches`, as one patch. A cleared object stays cleared as a whole."""
    cleared_fields: Metadata = {}
    for patch in patches:
        for name, value in patch.items():
            if value is None:
                cleared_fields[name] = None
            elif (
                isinstance(value, dict)
                and (previous := cleared_fields.get(name, {})) is not None
                and (nested_fields := _collect_cleared_fields([previous, value]))
            ):
                cleared_fields[name] = nested_fields
    return cleared_fields

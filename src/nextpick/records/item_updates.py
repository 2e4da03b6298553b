"""Updates to the catalogue, and the whole record that each makes of an item's stored record."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from nextpick.errors import NextpickError, UsageError
from nextpick.records.events import BadEvent, make_record_parser
from nextpick.records.market_overrides import restore_cleared_overrides
from nextpick.records.metadata import MAX_FIELDS, Metadata, encode_metadata, parse_metadata_record, validate_metadata

DEFAULT_MAX_REMOVED_PERCENT = 10.0
TOMBSTONE = b""  # stands for the null value of a withdrawn item, since None means that an item has no record

_parse_object = make_record_parser("json", dict[str, Any])


class RemovalLimitError(NextpickError):
    """A snapshot lacks more of the catalogue than `max_removed` allows. Nothing was written."""


class ItemChanges(msgspec.Struct):
    """The number of distinct items with each outcome."""

    added: int = 0
    updated: int = 0
    unchanged: int = 0
    withdrawn: int = 0
    # The items that a merge left as they were: withdrawn ones, and those whose merged record would be invalid.
    skipped_ids: list[str] = []


class ItemUpdates:
    """Validated updates by item id, which are merged into the stored records unless `replace` is set.

    With `snapshot` they are the whole catalogue: they restore withdrawn items, and all other items are withdrawn,
    unless those are more than `max_removed` percent of the listed items.
    """

    def __init__(
        self, *, replace: bool = False, snapshot: bool = False, max_removed: float = DEFAULT_MAX_REMOVED_PERCENT
    ) -> None:
        if not 0 <= max_removed <= 100:
            raise UsageError(f"max_removed is {max_removed}; expected a percentage from 0 to 100.")
        self.replace, self.snapshot, self.max_removed = replace, snapshot, max_removed
        # The values stay encoded, because a million dicts would take several times the memory.
        self.values_by_key: dict[bytes, list[bytes]] = {}

    def add_item(self, fields: Mapping[str, Any]) -> None:
        """Validate and add `fields`. In a merge, None or "" clears a field."""
        metadata = validate_metadata(fields, "item")
        if not self.replace:
            metadata = {name: None for name, value in fields.items() if value is None or value == ""} | metadata
            restore_cleared_overrides(metadata, fields)
        self.add_metadata(metadata)

    def add_metadata(self, metadata: Metadata) -> None:
        """Add `metadata`, which is already validated. Updates of one item apply in order."""
        value = encode_metadata(metadata)
        self.values_by_key.setdefault(metadata["item_id"].encode(), []).append(value)

    def add_withdrawal(self, item_id: object) -> None:
        metadata = validate_metadata({"item_id": item_id}, "item")
        self.values_by_key[metadata["item_id"].encode()] = [TOMBSTONE]

    def compute_value(self, key: bytes, stored_value: bytes | None) -> bytes | None:
        """Return the value that `key` should have, which is `stored_value` if no field changes, or None to skip it."""
        values = self.values_by_key[key]
        if values[-1] == TOMBSTONE:
            return TOMBSTONE
        if len(values) == 1 and (values[0] == stored_value or (stored_value is None and b"null" not in values[0])):
            return values[0]
        try:
            stored_item = parse_metadata_record(key, stored_value, "item").metadata
        except BadEvent:
            stored_item = None
        patches = list(map(msgspec.json.decode, values))
        try:
            item = patches[-1] if self.replace else self._merge_item(key, patches, stored_value, stored_item)
            if item is None:
                return None
            return stored_value if _has_same_fields(item, stored_item) else encode_metadata(item)
        except BadEvent:
            return None

    def check_removal_count(self, removed_count: int, listed_count: int) -> None:
        if removed_count * 100 > self.max_removed * listed_count:
            raise RemovalLimitError(
                f"Nothing was written: the snapshot lacks {removed_count} of the {listed_count} listed items "
                f"({100 * removed_count / listed_count:.3g}%), and the limit is {self.max_removed:g}%."
            )

    def _merge_item(
        self, key: bytes, patches: Sequence[Metadata], stored_value: bytes | None, stored_item: Metadata | None
    ) -> Metadata | None:
        """Return the merged item, or None if it stays withdrawn. Raise `BadEvent` if it is invalid."""
        if stored_value == TOMBSTONE and not self.snapshot and all(each.get("available") is None for each in patches):
            return None
        # The patches may correct the invalid field of an unreadable record, whose other fields then apply.
        item = merge_patches(stored_item or _parse_object(stored_value or b"{}"), patches)
        is_within_limits = stored_item and len(item) <= MAX_FIELDS and "markets" not in item
        return item if is_within_limits else validate_metadata(item, "item", key.decode())


def merge_patches(fields: Mapping[str, Any], patches: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Apply JSON merge patches (RFC 7396): null clears a field, objects merge, and other values replace.

    Unlike in the RFC, a name also matches in another letter case, as it does in rules, and null does not clear
    `available`, whose absence would make an out-of-stock item eligible.
    """
    merged = dict(fields)
    for patch in patches:
        names = {} if patch.keys() <= merged.keys() else {name.casefold(): name for name in merged.keys() - patch}
        for name, value in patch.items():
            if names and (stored_name := names.pop(name.casefold(), None)) is not None and name not in merged:
                merged[name] = merged.pop(stored_name)
            if isinstance(value, dict):
                stored_value = merged.get(name)
                merged[name] = merge_patches(stored_value if isinstance(stored_value, dict) else {}, [value])
            elif value is not None:
                merged[name] = value
            elif name.casefold() != "available":
                merged.pop(name, None)
    return merged


def _has_same_fields(item: Metadata, other: Metadata | None) -> bool:
    # Python considers True equal to 1, and the encodings do not.
    return item == other and msgspec.json.encode(item, order="sorted") == msgspec.json.encode(other, order="sorted")

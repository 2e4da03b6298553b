"""The catalogue as one release sees it: the items topic, layered over the item metadata stored in that release."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from itertools import compress
from typing import Any, Self

import numpy as np

from nextpick.config.rules import Rules, Where
from nextpick.errors import UsageError
from nextpick.records.metadata import Metadata, list_column
from nextpick.records.partial_items import inherit_fields
from nextpick.serving.catalogue.attribute_values import list_group_keys, normalize_name
from nextpick.serving.catalogue.attributes import AttributeTable
from nextpick.serving.catalogue.item_vectors import ENCODED_VECTOR, EncodedVectors
from nextpick.serving.catalogue.topic_catalogue import Catalogue, is_withdrawal
from nextpick.utils.arrays import Ints, Mask

MAX_QUOTED_NAME_LENGTH = 50
MAX_CACHED_GROUP_KEYS = 50_000


class ReleaseCatalogue:
    """Uses the row numbering of `topic` and writes no metadata to it, so other releases are unaffected."""

    def __init__(
        self,
        topic: Catalogue,
        release_metadata: Mapping[int, Metadata],
        release_vectors: EncodedVectors | None = None,
        vector_rows: Sequence[int] = (),
    ) -> None:
        """`release_metadata` is by row, and `vector_rows` has the row of each of `release_vectors`."""
        self.topic, self.item_ids, self.rows = topic, topic.item_ids, topic.rows
        self.release_rows = np.fromiter(release_metadata, np.int64)
        metadata: list[Metadata] = [{}] * (max(release_metadata, default=0) + 1)
        for row, item in release_metadata.items():
            metadata[row] = item
        # `_release_attributes` has the stored metadata, or the merged item at the rows of `_merged_mask`.
        self._stored_metadata, self._release_attributes = metadata.copy(), AttributeTable(metadata)
        self._merged_mask, self._merged_version = np.zeros(len(metadata), np.bool_), 0
        self._release_mask = np.zeros(len(metadata), np.bool_)
        self._release_mask[self.release_rows] = True
        self._release_has_items = not all(map(is_withdrawal, release_metadata.values()))
        self._release_vectors = np.zeros(0, ENCODED_VECTOR) if release_vectors is None else release_vectors
        self._vector_indices = np.full(max(vector_rows, default=0) + 1, -1, np.int32)  # by row
        self._vector_indices[list(vector_rows)] = np.arange(len(vector_rows))
        self._group_keys: dict[tuple[str, str, str | None], list[str]] = {}  # caches `list_group_keys`
        self._group_keys_version = 0

    @classmethod
    def allocate_rows(
        cls, topic: Catalogue, release_metadata: Sequence[Metadata], release_vectors: EncodedVectors | None = None
    ) -> Self:
        """Allocate rows in `topic` for the items of `release_metadata`, and return the release's view of it.

        `release_vectors` has one entry for each of those items.
        """
        rows = topic.allocate_rows(list_column(release_metadata, "item_id"))
        row_list, is_listed = rows.tolist(), topic.listed_mask[rows]
        metadata = dict(compress(zip(row_list, release_metadata, strict=True), (~is_listed).tolist()))
        # The topic never unlists an item, and a record that inherits nothing now never will.
        for row, item in compress(zip(row_list, release_metadata, strict=True), is_listed.tolist()):
            if topic.cleared_fields[row] is not None and _merge_record(topic, row, item):
                metadata[row] = item
        return cls(topic, metadata, release_vectors, () if release_vectors is None else row_list)

    @property
    def has_items(self) -> bool:
        """Whether the shop keeps a catalogue. One that only withdraws items does not."""
        return self.topic.has_items or self._release_has_items

    def get_row_metadata(self, row: int) -> Metadata:
        return self._select_attributes(row).metadata[row]

    def get_metadata(self, item_id: str) -> Metadata:
        return self.get_row_metadata(self.rows.get(item_id, 0))

    def get_title(self, item_id: str, market: str | None = None) -> str:
        return self.get_value(item_id, "title", market) or item_id

    def get_value(self, item_id: str, name: str, market: str | None = None) -> Any:
        """Return the value that `item_id` has in `market` for the normalized attribute `name`, or None."""
        row = self.rows.get(item_id, 0)
        return self._select_attributes(row).get_row_value(row, name, market)

    @property
    def has_markets(self) -> bool:
        return any(table.markets for table in self._get_tables())

    def has_market(self, market: str | None) -> bool:
        """Return whether any item has overrides for `market`."""
        return any(market in table.markets for table in self._get_tables())

    def has_attribute(self, name: str) -> bool:
        return any(table.has_attribute(name) for table in self._get_tables())

    def get_index_version(self, market: str | None) -> tuple[int, ...]:
        """Return a value that changes whenever `match_filter` could change for a repeated filter on values."""
        self._get_merged_mask()
        return self.topic.text_version, *(table.get_index_version(market) for table in self._get_tables())

    def is_described(self, item_id: str) -> bool:
        return bool(self.get_metadata(item_id))

    def list_group_keys(self, item_id: str, name: str, market: str | None = None) -> list[str]:
        """Return the values of the normalized attribute `name` under which `at_most` counts `item_id`."""
        if self._group_keys_version != self.topic.version or len(self._group_keys) == MAX_CACHED_GROUP_KEYS:
            self._group_keys_version = self.topic.version
            self._group_keys.clear()
        if (keys := self._group_keys.get((item_id, name, market))) is None:
            keys = self._group_keys[item_id, name, market] = list_group_keys(
                name, self.get_value(item_id, name, market)
            )
        return keys

    def get_vectors(self, rows: Ints) -> EncodedVectors:
        """Return the vector of each of `rows`: the topic's, or else the release's. `dim` is 0 if neither has one."""
        vectors = self.topic.vectors.take(rows * (rows < len(self.topic.vectors)))
        indices = self._vector_indices[rows * (rows < len(self._vector_indices))]
        is_from_release = (vectors["dim"] == 0) & (indices >= 0)
        vectors[is_from_release] = self._release_vectors.take(indices[is_from_release])
        return vectors

    def drop_listed_rows(self, rows: Ints) -> Ints:
        """Return those of `rows` whose item the topic does not list."""
        return rows[~self.topic.listed_mask[rows]]

    def drop_replaced_rows(self, rows: Ints) -> Ints:
        """Return those of `release_rows` in `rows` whose item still has fields from the release."""
        return rows[~self.topic.listed_mask[rows] | self._get_merged_mask()[rows]]

    def get_described_rows(self) -> Ints:
        """Return the rows that only the release describes, followed by those that the topic lists."""
        return np.concatenate([self.drop_listed_rows(self.release_rows), self.topic.listed_rows])

    def compute_described_mask(self) -> Mask:
        """Return, by row, whether the topic or the release describes the item."""
        mask = self.topic.listed_mask[: len(self.item_ids)].copy()
        mask[: len(self._release_mask)] |= self._release_mask
        return mask

    def compute_eligible_mask(self, filters: Sequence[Where], market: str | None = None) -> Mask:
        """Return, by row, whether the item is available and meets every condition of `filters` in `market`."""
        return self._combine_masks(lambda table: table.compute_eligible_mask(filters, market))

    def match_filter(self, where: Where, market: str | None = None) -> Mask:
        """Return, by row, whether the item meets every condition of `where` in `market`, available or not."""
        return self._combine_masks(lambda table: table.match_filter(where, market))

    def find_unknown_attributes(self, rules: Rules) -> list[str]:
        """Return the attributes that `rules` name and that neither the topic nor the release has."""
        return sorted(name for name in rules.collect_attribute_names() if not self.has_attribute(normalize_name(name)))

    def validate_rules(self, rules: Rules | None) -> None:
        """Raise `UsageError` if a request's `rules` name an attribute that no item has."""
        if not rules or not (unknown_names := self.find_unknown_attributes(rules)):
            return
        name = unknown_names[0][:MAX_QUOTED_NAME_LENGTH]
        known_names = [name for table in self._get_tables() for name in table.collect_attribute_names()]
        nearest = get_close_matches(normalize_name(name), known_names, n=1, cutoff=0)
        hint = f"The nearest is {nearest[0][:MAX_QUOTED_NAME_LENGTH]!r}." if nearest else "The catalogue is empty."
        raise UsageError(f"The rules name the attribute {name!r}, which no item has. {hint}")

    def _get_tables(self) -> tuple[AttributeTable, AttributeTable]:
        return self.topic.attributes, self._release_attributes

    def _combine_masks(self, compute_mask: Callable[[AttributeTable], Mask]) -> Mask:
        """Return, for each row, the result of `compute_mask` on the table that has its current metadata."""
        mask, row_count = compute_mask(self.topic.attributes), len(self._release_mask)
        release_mask = self._release_mask & ~self.topic.listed_mask[:row_count] | self._get_merged_mask()
        if release_mask.any():
            np.copyto(mask[:row_count], compute_mask(self._release_attributes), where=release_mask)
        return mask

    def _select_attributes(self, row: int) -> AttributeTable:
        """Return the table that has the current metadata of `row`."""
        topic = self.topic
        if row >= len(self._stored_metadata):
            return topic.attributes
        is_merged = topic.cleared_fields[row] is not None and self._get_merged_mask()[row]
        return self._release_attributes if is_merged or not topic.attributes.metadata[row] else topic.attributes

    def _get_merged_mask(self) -> Mask:
        """Return, by row, whether a partial record inherits fields from the release. New records are merged first."""
        if self._merged_version != self.topic.version:
            rows = self.topic.find_record_changes(self._merged_version)
            rows, self._merged_version = rows[rows < len(self._release_mask)], self.topic.version
            self._merged_mask[rows] = False
            topic = self.topic
            for row in rows[self._release_mask[rows]].tolist():
                is_partial = topic.cleared_fields[row] is not None
                if is_partial and (item := _merge_record(topic, row, self._stored_metadata[row])):
                    self._release_attributes.update_row(row, item)
                    self._merged_mask[row] = True
        return self._merged_mask


def _merge_record(topic: Catalogue, row: int, release_item: Metadata) -> Metadata | None:
    """Return the record at `row` merged into `release_item`, or None if it inherits nothing from it."""
    record = topic.attributes.metadata[row]
    item = inherit_fields(record, topic.cleared_fields[row], release_item)
    return None if item is record else item

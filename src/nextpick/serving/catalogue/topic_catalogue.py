"""The current contents of the items and users topics."""

from array import array
from collections.abc import Iterable, Sequence
from itertools import compress, count, filterfalse

import numpy as np

from nextpick.records.item_groups import get_group_id
from nextpick.records.market_overrides import get_overrides
from nextpick.records.metadata import Metadata, list_column
from nextpick.serving.catalogue.attributes import AttributeTable
from nextpick.serving.catalogue.inverted_index import TEXT_FIELDS, InvertedIndex, extract_terms
from nextpick.serving.catalogue.item_vectors import ENCODED_VECTOR, EncodedVectors, encode_vector
from nextpick.utils.arrays import Ints

MAX_TEXT_LENGTH = 500  # characters
ITEM_BATCH_SIZE = 500  # for `put_items`; a batch then stays in the CPU cache between its passes
MATCHED_FIELDS = *TEXT_FIELDS, "group_id"  # they determine the proxies of a new item


def trim_metadata(item: Metadata) -> Metadata:
    """Drop `vector`, which is stored in encoded form, and `text` beyond MAX_TEXT_LENGTH, which only training reads."""
    trimmed = dict(item)
    trimmed.pop("vector", None)
    if overrides := get_overrides(item):
        trimmed["markets"] = {market: trim_metadata(fields) for market, fields in overrides.items()}
    if "text" in trimmed:
        trimmed["text"] = trimmed["text"][:MAX_TEXT_LENGTH]
    return trimmed


def _needs_trimming(item: Metadata) -> bool:
    return "vector" in item or "markets" in item or len(item.get("text", "")) > MAX_TEXT_LENGTH


def make_withdrawal(item_id: str) -> Metadata:
    return {"item_id": item_id, "available": False}


def is_withdrawal(item: Metadata) -> bool:
    """Return whether `item` says only that it is unavailable."""
    return not item.get("available", True) and item.keys() == {"item_id", "available"}


class Catalogue:
    """Row 0 represents every item that the topic does not list: available, with no attributes.

    All releases share this row numbering, so an item that only a release describes also has a row, with empty
    metadata. An id that occurs only in events never has one.
    """

    def __init__(self) -> None:
        self.item_ids: list[str] = [""]
        self.rows: dict[str, int] = {}
        self.attributes = AttributeTable([{}])
        self.cleared_fields: list[Metadata | None] = [None]  # by row; None unless its record is partial
        self.withdrawn_group_ids: dict[int, str] = {}  # by row, the group that an item had before its withdrawal
        self.users: dict[str, Metadata] = {}
        self.version = 0
        self.text_version = 0  # the last version in which an item was listed, or its MATCHED_FIELDS or vector changed
        self.vector_version = 0  # the number of changes to `vectors`
        self.has_items = False  # whether the topic has had any record other than a withdrawal
        self.vectors: EncodedVectors = np.zeros(1, ENCODED_VECTOR)  # by row, up to the last row that has a vector
        self.listed_rows = array("i")  # in the order in which the topic first mentioned them
        self.listed_mask = np.zeros(1, np.bool_)  # by row; it may be longer than `item_ids`
        self.text_index = InvertedIndex()  # filled by `update_text_index`, only once a new item needs it
        self._record_versions = np.zeros(1, np.int64)  # by row
        self._text_versions = np.zeros(1, np.int64)  # by row
        self._indexed_version, self._unindexed_rows = 0, np.zeros(0, np.int64)
        self._indexed_metadata: dict[int, Metadata] = {}

    def put_item(self, item: Metadata, cleared_fields: Metadata | None = None) -> None:
        """Store a whole record or, if `cleared_fields` is not None, a partial one."""
        row = self.allocate_row(item["item_id"])
        has_new_vector = not is_withdrawal(item) and self._put_vector(row, item.get("vector", ()))
        item, previous = trim_metadata(item), self.attributes.metadata[row]
        if previous == item and not has_new_vector and self.cleared_fields[row] == cleared_fields:
            return
        self.has_items = self.has_items or not is_withdrawal(item)
        if not is_withdrawal(item):
            self.withdrawn_group_ids.pop(row, None)
        elif group_id := get_group_id(previous):
            self.withdrawn_group_ids[row] = group_id
        self.attributes.update_row(row, item)
        self.version += 1
        self.cleared_fields[row], self._record_versions[row] = cleared_fields, self.version
        if not previous:
            self.listed_rows.append(row)
            self.listed_mask[row] = True
        if not previous or has_new_vector or any(previous.get(name) != item.get(name) for name in MATCHED_FIELDS):
            self.text_version = self._text_versions[row] = self.version

    def put_items(self, items: Sequence[Metadata], cleared_fields: Sequence[Metadata | None] | None = None) -> None:
        """Like `put_item` for each of `items`, but several times as fast for those that are not yet listed.

        The catalogue keeps the dicts, so the caller must not change them.
        """
        cleared_fields = cleared_fields or [None] * len(items)
        rows = self.allocate_rows(list_column(items, "item_id"))
        is_new = np.zeros(len(rows), np.bool_)
        is_new[np.unique(rows, return_index=True)[1]] = True
        is_new &= ~self.listed_mask[rows]
        if is_new.any():
            selectors = is_new.tolist()
            self._list_items(rows[is_new], list(compress(items, selectors)), compress(cleared_fields, selectors))
        for index in np.flatnonzero(~is_new).tolist():
            self.put_item(items[index], cleared_fields[index])

    def withdraw_item(self, item_id: str) -> None:
        self.put_item(make_withdrawal(item_id))

    def get_metadata(self, item_id: str) -> Metadata:
        return self.attributes.metadata[self.rows.get(item_id, 0)]

    def is_listed(self, item_id: str) -> bool:
        return bool(self.get_metadata(item_id))

    def allocate_row(self, item_id: str) -> int:
        """Return the row of `item_id`, adding one with empty metadata if it has none."""
        if item_id not in self.rows:
            self._append_rows([item_id])
        return self.rows[item_id]

    def allocate_rows(self, item_ids: Sequence[str]) -> Ints:
        """Return `allocate_row` of each of `item_ids`."""
        if new_ids := list(dict.fromkeys(filterfalse(self.rows.__contains__, item_ids))):
            self._append_rows(new_ids)
        if len(new_ids) == len(item_ids):
            return np.arange(len(self.item_ids) - len(new_ids), len(self.item_ids))
        return np.fromiter(map(self.rows.__getitem__, item_ids), np.int64, len(item_ids))

    def find_record_changes(self, since_version: int) -> Ints:
        """Return the rows whose record changed after `since_version`."""
        return np.flatnonzero(self._record_versions > since_version)

    def find_text_changes(self, since_version: int) -> Ints:
        """Return the rows whose text changed after `since_version`, in the order of their last change."""
        rows = np.flatnonzero(self._text_versions > since_version)
        return rows[self._text_versions[rows].argsort()]

    def update_text_index(self, max_item_count: int) -> bool:
        """Index up to `max_item_count` changed items. Return True once `text_index` is current."""
        if not len(self._unindexed_rows) and self._indexed_version < self.text_version:
            self._unindexed_rows = self.find_text_changes(self._indexed_version)
            self._indexed_version = self.text_version
        rows, self._unindexed_rows = np.split(self._unindexed_rows, [max_item_count])
        for row in rows.tolist():
            if terms := extract_terms(item := self.attributes.metadata[row]):  # a withdrawn item keeps its terms
                previous = self._indexed_metadata.get(row)
                self.text_index.update_row(row, terms, extract_terms(previous) if previous else set())
                self._indexed_metadata[row] = item
        return not len(self._unindexed_rows) and self._indexed_version == self.text_version

    def _append_rows(self, item_ids: Sequence[str]) -> None:
        start = len(self.item_ids)
        self.rows.update(zip(item_ids, count(start), strict=False))
        self.item_ids += item_ids
        self.attributes.append_rows(len(item_ids))
        self.cleared_fields += [None] * len(item_ids)
        self.version += len(item_ids)
        if len(self.item_ids) > len(self.listed_mask):
            for column in self.listed_mask, self._record_versions, self._text_versions:
                column.resize(max(2 * start, len(self.item_ids)), refcheck=False)

    def _list_items(self, rows: Ints, items: list[Metadata], cleared_fields: Iterable[Metadata | None]) -> None:
        """Store the first record of each of `rows`."""
        row_list = rows.tolist()
        for index in compress(count(), map(_needs_trimming, items)):
            self._put_vector(row_list[index], items[index].get("vector", ()))
            items[index] = trim_metadata(items[index])
        for row, fields in zip(row_list, cleared_fields, strict=True):
            self.cleared_fields[row] = fields
        self.has_items = self.has_items or not all(map(is_withdrawal, items))
        self.attributes.fill_rows(row_list, items)
        self.listed_rows.extend(row_list)
        self.listed_mask[rows] = True
        self._record_versions[rows] = self._text_versions[rows] = self.version + 1 + np.arange(len(rows))
        self.version = self.text_version = self.version + len(rows)

    def _put_vector(self, row: int, vector: Sequence[float]) -> bool:
        """Store `vector` and return whether it changed."""
        if row >= len(self.vectors):
            if not vector:
                return False
            self.vectors.resize(row + 1 + row // 8, refcheck=False)
        previous, self.vectors[row] = self.vectors[row].tobytes(), encode_vector(vector)
        is_changed: bool = self.vectors[row].tobytes() != previous
        self.vector_version += is_changed
        return is_changed

"""A user's history at serving time: their recent interactions, merged with what the release stores about them."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE, EventTypes
from nextpick.features.rating_range import RatingRange
from nextpick.features.user_history import UserHistory, UserHistoryBatch
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.records.metadata import Metadata
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.encoders.history_events import EVENT_RECORD, HistoryEventCache, ItemCodes
from nextpick.serving.encoders.history_kernels import merge_events, select_inputs
from nextpick.storage.object_store import CorruptDataError
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask, pad_rows

MAX_CACHE_BYTES = 64 << 20  # A larger cache is discarded, and each session is encoded again at its next event.


@dataclass(frozen=True)
class UserHistories(Sequence[UserHistory]):
    """The distinct items of a chunk of queries, newest first. Each array is [batch, at least 1]."""

    codes: Int32s  # of `item_codes`, padded with 0
    values: Floats  # NEGATIVE_EVENT_VALUE for padding, and for an item that was seen but that no model reads
    is_negative: Mask  # Only rating models read these.
    user_indices: Ints  # [batch]
    item_codes: ItemCodes
    has_all_seen_items: bool  # whether `codes` cover each query's profile, session and archives

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: Any) -> Any:
        mask = self.values[row] != NEGATIVE_EVENT_VALUE
        item_ids = self.item_codes.list_item_ids(self.codes[row, mask])
        return dict(zip(item_ids, self.values[row, mask].tolist(), strict=True))

    def get_item_indices(self) -> Int32s:
        """Return `codes` with 0 for each item that the release lacks."""
        return self.codes * (self.codes < self.item_codes.known_count)


@dataclass(frozen=True)
class SeenItems(Sequence[Collection[str]]):
    """For each query, the items of `histories` and its `other_item_ids`. Most queries only need their indices."""

    histories: UserHistories
    other_item_ids: Sequence[Collection[str]]

    def __len__(self) -> int:
        return len(self.other_item_ids)

    def __getitem__(self, row: Any) -> Any:
        return {*self._history_item_ids[row], *self.other_item_ids[row]}

    @cached_property
    def _history_item_ids(self) -> list[list[str]]:
        is_item = self.histories.codes > 0
        item_ids = self.histories.item_codes.list_item_ids(self.histories.codes[is_item])
        return [item_ids[start:stop] for start, stop in pairwise([0, *is_item.sum(axis=1).cumsum().tolist()])]


class UserHistoryTable:
    """A profile holds only recent events from Kafka. This table adds imported logs and older events."""

    def __init__(
        self,
        files: ArtifactBundle,
        index: VocabularyIndex,
        item_ids: np.ndarray,
        rating_range: RatingRange,
        event_types: EventTypes,
        based_on: str | None,
    ) -> None:
        self._index, self._item_ids, self._based_on = index, item_ids, based_on
        self._arrays = arrays = {name.removesuffix(".npy"): files.read_array(name) for name in files}
        vocabulary = index.vocabulary
        self._starts = np.asarray(arrays.get("starts", [0, 0]), np.int64)
        self._items = np.asarray(arrays.get("items", []), np.int32)
        self._values = np.asarray(arrays.get("values", []), np.float32)
        if arrays:
            self._check_bounds()
        self._min_value = event_types.min_positive_rating if vocabulary.has_ratings else 0
        # A release in format 1, which has no `rating_range`, keeps reading its stored histories as it was trained on.
        is_marked = vocabulary.rating_range is not None
        self.has_negative_items = is_marked and bool((self._values < self._min_value).any())
        self._create_cache = partial(HistoryEventCache, index, item_ids, rating_range, event_types)
        self.cache = self._create_cache()

    def get_user_index(self, user_id: str | None) -> int:
        """Return 0 for a user whom the table does not hold."""
        return self._index.get_user_index(user_id) if self._arrays else 0

    def get_negative_items(self, user_id: str | None) -> UserHistory:
        """Return the stored negative items of `user_id`, oldest first."""
        if not self.has_negative_items or not (user_index := self.get_user_index(user_id)):
            return {}
        start, stop = self._starts[user_index : user_index + 2]
        entries = start + np.flatnonzero(self._values[start:stop] < self._min_value)[::-1]
        return dict(zip(self._item_ids[self._items[entries]].tolist(), self._values[entries].tolist(), strict=True))

    def list_stored_item_ids(self, user_id: str | None) -> list[str]:
        """Return the items of the stored history of `user_id`, newest first."""
        if not (user_index := self.get_user_index(user_id)):
            return []
        entries = slice(*self._starts[user_index : user_index + 2])
        return self._item_ids[self._items[entries][self._values[entries] != NEGATIVE_EVENT_VALUE]].tolist()

    def iter_histories(
        self, queries: Sequence[RecommendationQuery], max_size: int, max_entries: int, keep_order: bool = False
    ) -> Iterator[tuple[Sequence[int], UserHistories]]:
        """Yield the histories of chunks of `queries`, with their indices. A chunk is padded to its longest history.

        It has up to `max_size` queries and about `max_entries` entries. The queries are of similar length or, with
        `keep_order`, consecutive.
        """
        if self.cache.size_bytes > MAX_CACHE_BYTES:
            self.cache = self._create_cache()
        # Only the stream shares the cache, so requests need no lock.
        cache = self.cache if queries and queries[0].cache_row else self._create_cache()
        records, user_indices = self._encode_events(queries, cache), np.zeros(len(queries), np.int64)
        if self._based_on == "user" and self._arrays:
            user_indices = self._index.get_user_indices([query.user_id for query in queries])
        event_counts = np.fromiter(map(len, records), np.int64, len(records)) // EVENT_RECORD.itemsize
        lengths = event_counts + (self._starts[user_indices + 1] - self._starts[user_indices]) * (user_indices > 0)
        vocabulary = self._index.vocabulary
        stored = self._starts, self._items, self._values, vocabulary.has_ratings, vocabulary.default_rating
        order = np.arange(len(queries)) if keep_order else lengths.argsort(kind="stable")
        for rows in _split_by_size(order, lengths, max_size, max_entries):
            indices = range(len(rows)) if len(rows) == len(queries) else rows.tolist()
            events = np.frombuffer(b"".join(map(records.__getitem__, indices)), EVENT_RECORD)
            arrays = merge_events(events, event_counts[rows], user_indices[rows], *stored)
            yield indices, UserHistories(*arrays, user_indices[rows], cache.item_codes, self._based_on == "user")

    def build_batch(
        self, histories: UserHistories, user_metadata: Sequence[Metadata | None] | None, omit_negative: bool = False
    ) -> UserHistoryBatch[np.ndarray]:
        """Return the inputs of history models. `user_metadata` from the topic overrides what the release stores.

        It is None if no model reads attributes or friends.
        """
        mask = histories.values != NEGATIVE_EVENT_VALUE
        if omit_negative:
            mask &= ~histories.is_negative
        index, (keys, item_indices) = self._index, self._map_items(histories, mask)
        items, values = select_inputs(keys, item_indices, histories.values, mask, index.vocabulary.has_ratings)
        if user_metadata is None:
            return UserHistoryBatch(items, values, *np.zeros((2, len(items), 1), np.int64))
        attributes, friends = [], []
        for user_index, user in zip(histories.user_indices.tolist(), user_metadata, strict=True):
            attributes.append(index.get_attribute_indices(user) if user else self._read_row("attributes", user_index))
            friends.append(index.get_friend_indices(user) if user else self._read_row("friends", user_index))
        return UserHistoryBatch(items, values, pad_rows(attributes, np.int64), pad_rows(friends, np.int64))

    def _check_bounds(self) -> None:
        """Raise `CorruptDataError` for an index that `merge_events`, which checks none, must not follow."""
        starts, items, user_count = self._starts, self._items, len(self._index.vocabulary.users)
        has_lengths = len(starts) >= user_count + 2 and starts.max() <= len(items) == len(self._values)
        if not has_lengths or starts.min() < 0 or items.max(initial=0) >= len(self._item_ids):
            raise CorruptDataError(
                f"The stored histories have {len(starts)} offsets into {len(items)} entries, which do not match "
                f"{user_count} users and {len(self._item_ids) - 1} items."
            )

    def _encode_events(self, queries: Sequence[RecommendationQuery], cache: HistoryEventCache) -> list[bytes]:
        """Return each query's records: its interactions, oldest first, and then what overrides them."""
        rows = [query.cache_row for query in queries]
        if self._based_on == "item":
            records = cache.encode_sessions(rows, [query.select_interactions(True) for query in queries])
        else:
            records = cache.encode_sessions(rows, [query.session for query in queries])
        if self._based_on == "user":
            if any(query.profile for query in queries):
                profiles = cache.encode_profiles(rows, [query.profile for query in queries])
                records = list(map(bytes.__add__, profiles, records, strict=True))
            for index in [index for index, query in enumerate(queries) if query.archives]:
                records[index] += cache.encode_archives(rows[index], queries[index].archives)
        if indices := [index for index, query in enumerate(queries) if query.negative_items or query.omitted_item_id]:
            overrides = cache.encode_overrides([self._get_overrides(queries[index]) for index in indices])
            for index, override_records in zip(indices, overrides, strict=True):
                records[index] += override_records
        return records

    def _get_overrides(self, query: RecommendationQuery) -> UserHistory:
        """Return each negative item's low rating, and NEGATIVE_EVENT_VALUE for each item that no model may read."""
        overrides = query.negative_items or {}
        if not self._index.vocabulary.has_ratings:
            overrides = dict.fromkeys(overrides, NEGATIVE_EVENT_VALUE)
        return overrides | {query.omitted_item_id: NEGATIVE_EVENT_VALUE} if query.omitted_item_id else overrides

    def _map_items(self, histories: UserHistories, mask: Mask) -> tuple[Int32s, Int32s]:
        """Return a key that the variants of a group share, and the input index, for each entry in `mask`."""
        index, keys, item_indices = self._index, histories.codes, histories.get_item_indices()
        if not (index.siblings or index.proxy_item_indices):
            return keys, item_indices
        mask = mask if index.siblings else mask & (item_indices == 0)
        codes, positions = np.unique(keys[mask], return_inverse=True)
        item_ids = histories.item_codes.list_item_ids(codes)
        item_indices[mask] = index.get_input_item_indices(item_ids)[positions]
        if (sibling_indices := index.find_sibling_indices(item_ids)) is not None:
            keys = keys.copy()
            keys[mask] = np.where(sibling_indices > 0, sibling_indices, codes)[positions]
        return keys, item_indices

    def _read_row(self, name: str, user_index: int) -> list[int]:
        return list(filter(None, self._arrays[name][user_index].tolist())) if user_index else []


def _split_by_size(order: Ints, lengths: Ints, max_size: int, max_entries: int) -> Iterator[Ints]:
    """Split `order`, indices into `lengths`. Each part is sorted, so one that has every index is in query order."""
    while len(order):
        widths = np.maximum.accumulate(lengths[order[:max_size]])
        size = np.count_nonzero(np.arange(len(widths)) * widths <= max_entries)
        yield np.sort(order[:size])
        order = order[size:]

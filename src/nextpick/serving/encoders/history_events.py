"""Encodes interactions as the fixed-size records from which user histories are merged, and caches them by session.

A record depends only on its interaction and the release, so no change to the catalogue or the rules invalidates it.
"""

from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from math import nan

import msgspec
import numpy as np

from nextpick.config.event_types import EventTypes
from nextpick.features.rating_range import RatingRange
from nextpick.features.user_history import UserHistory
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.sessions.archive import decode_archive
from nextpick.sessions.session import Interaction, PackedInteractions, unpack_interactions
from nextpick.utils.arrays import Int32s, Ints

# `level` is that of a positive event, 0 for a negative one, or one of the constants below. NaN is no `rating`.
EVENT_RECORD = np.dtype([("code", np.int32), ("level", np.int32), ("rating", np.float32)])
PASSIVE_LEVEL = -1  # The record is ignored.
ARCHIVED_LEVEL = -2  # The item was seen.
OVERRIDE_LEVEL = -3  # The item is negative, and `rating` replaces its value.

ENTRY_OVERHEAD_BYTES = 250  # of the Python objects for one cache entry or one unknown item id


class ItemCodes:
    """An item's code is its index in the release or, if it has none, a number from `known_count` upwards."""

    def __init__(self, index: VocabularyIndex, item_ids: np.ndarray) -> None:
        self._index, self._item_ids, self.known_count = index, item_ids, len(item_ids)
        self._unknown_codes: dict[str, int] = {}
        self._unknown_ids: list[str] = []

    @property
    def unknown_count(self) -> int:
        return len(self._unknown_ids)

    def assign_codes(self, item_ids: Sequence[str]) -> Ints:
        codes = self._index.get_item_indices(item_ids)
        if positions := (codes == 0).nonzero()[0].tolist():
            codes[positions] = [self._assign_unknown_code(item_ids[position]) for position in positions]
        return codes

    def list_item_ids(self, codes: Int32s) -> list[str]:
        item_ids = self._item_ids.take(codes, mode="clip").tolist()
        for position in (codes >= self.known_count).nonzero()[0].tolist():
            item_ids[position] = self._unknown_ids[codes.item(position) - self.known_count]
        return item_ids

    def _assign_unknown_code(self, item_id: str) -> int:
        if (code := self._unknown_codes.get(item_id)) is None:
            code = self._unknown_codes[item_id] = self.known_count + len(self._unknown_ids)
            self._unknown_ids.append(item_id)
        return code


class _CacheEntry(msgspec.Struct, gc=False):
    source: bytes = b""  # the packed interactions or the archive that `records` encode
    interaction_count: int = 0
    records: bytes = b""


class HistoryEventCache:
    """An entry is used only if its bytes are a prefix of the session's, so it cannot be stale.

    An appended event is all that is then encoded. A late event, an eviction or a new session starts the entry again.
    """

    def __init__(
        self, index: VocabularyIndex, item_ids: np.ndarray, rating_range: RatingRange, event_types: EventTypes
    ) -> None:
        self.item_codes, self._rating_range = ItemCodes(index, item_ids), rating_range
        self._has_ratings, self._get_meaning = index.vocabulary.has_ratings, event_types.get_meaning
        # By cache row.
        self._profiles: dict[int, _CacheEntry] = {}
        self._sessions: dict[int, _CacheEntry] = {}
        self._archives: dict[int, _CacheEntry] = {}
        self._content_bytes = 0

    @property
    def size_bytes(self) -> int:
        entry_count = len(self._profiles) + len(self._sessions) + len(self._archives) + self.item_codes.unknown_count
        return self._content_bytes + ENTRY_OVERHEAD_BYTES * entry_count

    def encode_profiles(self, rows: Sequence[int], profiles: Iterable[Sequence[Interaction]]) -> list[bytes]:
        """Return the records of each of `profiles`, oldest first. `rows` are their cache rows, or 0 for none."""
        return self._encode_sequences(self._profiles, rows, profiles)

    def encode_sessions(self, rows: Sequence[int], sessions: Iterable[Sequence[Interaction]]) -> list[bytes]:
        """Do as `encode_profiles` for `sessions`."""
        return self._encode_sequences(self._sessions, rows, sessions)

    def encode_archives(self, row: int, archives: Sequence[bytes]) -> bytes:
        """Return a record for each item id in `archives`."""
        source = b"".join(archives)
        if (entry := self._archives.get(row)) is None or entry.source != source:
            self._remove_entry(self._archives, row)
            item_ids = list(chain.from_iterable(decode_archive(archive).list_item_ids() for archive in archives))
            entry = self._archives[row] = _CacheEntry(source, 0, self._pack_records(item_ids, ARCHIVED_LEVEL, nan))
            self._content_bytes += len(source) + len(entry.records)
        return entry.records

    def encode_overrides(self, overrides: Sequence[UserHistory]) -> list[bytes]:
        """Return the records that set the item values of each of `overrides`."""
        values = list(chain.from_iterable(each.values() for each in overrides))
        records = self._pack_records(list(chain.from_iterable(overrides)), OVERRIDE_LEVEL, values)
        offsets = EVENT_RECORD.itemsize * np.cumsum([0, *map(len, overrides)])
        return [records[start:stop] for start, stop in pairwise(offsets.tolist())]

    def evict_row(self, row: int) -> None:
        for entries in self._profiles, self._sessions, self._archives:
            self._remove_entry(entries, row)

    def _remove_entry(self, entries: dict[int, _CacheEntry], row: int) -> None:
        if (entry := entries.pop(row, None)) is not None:
            self._content_bytes -= len(entry.source) + len(entry.records)

    def _encode_sequences(
        self, entries: dict[int, _CacheEntry], rows: Sequence[int], sequences: Iterable[Sequence[Interaction]]
    ) -> list[bytes]:
        added: list[Interaction] = []
        pending, added_bytes, record_size = [], 0, EVENT_RECORD.itemsize
        for row, sequence in zip(rows, sequences, strict=True):
            if row and type(sequence) is PackedInteractions:
                packed, count = sequence.packed, len(sequence)
                if (entry := entries.get(row)) is None or not packed.startswith(entry.source):
                    self._remove_entry(entries, row)
                    entry = entries[row] = _CacheEntry()
                suffix, added_count = packed[len(entry.source) :], count - entry.interaction_count
                added += unpack_interactions(suffix, added_count)
                added_bytes += len(suffix) + record_size * added_count
                entry.source, entry.interaction_count = packed, count
            else:
                entry = _CacheEntry()
                added += sequence
            pending.append((entry, record_size * len(added)))
        self._content_bytes += added_bytes
        # One session may occur several times, so each result is taken before its next event is appended.
        records, results, start = self._encode_interactions(added), [], 0
        for entry, stop in pending:
            entry.records += records[start:stop]
            results.append(entry.records)
            start = stop
        return results

    def _encode_interactions(self, interactions: Sequence[Interaction]) -> bytes:
        event_types = [interaction.event_type for interaction in interactions]
        meanings = {event_type: self._get_meaning(event_type) for event_type in set(event_types)}
        levels = {name: PASSIVE_LEVEL if each.polarity == "passive" else each.level for name, each in meanings.items()}
        ratings: np.ndarray | float = nan
        if self._has_ratings:
            ratings = np.array([interaction.rating for interaction in interactions], np.float64)
            ratings[(ratings < self._rating_range[0]) | (ratings > self._rating_range[1])] = nan
        item_ids = [interaction.item_id for interaction in interactions]
        return self._pack_records(item_ids, list(map(levels.__getitem__, event_types)), ratings)

    def _pack_records(
        self, item_ids: Sequence[str], levels: list[int] | int, ratings: np.ndarray | list[float] | float
    ) -> bytes:
        records = np.empty(len(item_ids), EVENT_RECORD)
        records["code"], records["level"], records["rating"] = self.item_codes.assign_codes(item_ids), levels, ratings
        return records.tobytes()

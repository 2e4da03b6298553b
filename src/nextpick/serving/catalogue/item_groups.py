"""The groups of variants, as one release sees them.

Training merges a group into one item of the vocabulary. Groups that arrive later can have several known members.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice, repeat

import numpy as np

from nextpick.features.vocabulary import SiblingIndices
from nextpick.records.item_groups import GroupMember, get_group_id
from nextpick.serving.batches import RankedBatch
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.release_rows import ReleaseRows
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.utils.arrays import Ints, Mask

# A known variant with less than this fraction of the sessions of its group's primary item is read as that item.
MIN_SESSION_FRACTION = 0.2


class ItemGroups:
    """Numbers the groups of two or more items from 1. Group 0 stands for no group.

    A group's primary item is its known member with the most training sessions, or else its best member.
    """

    def __init__(
        self, catalogue: ReleaseCatalogue, release: LoadedRelease | None, merged_items: Mapping[str, GroupMember]
    ) -> None:
        """Allocate a catalogue row for each of `merged_items`, the variants that the training of `release` merged."""
        self._catalogue, self._session_counts = catalogue, release.session_counts if release else np.zeros(1, np.int64)
        self._merged_items = {catalogue.topic.allocate_row(item_id): each for item_id, each in merged_items.items()}
        self._merged_rows = np.fromiter(self._merged_items, np.int64)
        self._merged_counts = np.array([each.session_count for each in merged_items.values()], np.int64)
        self._index = release.index if release else None
        self.release_rows = ReleaseRows(self._index, catalogue.item_ids)
        self._synced_version = -1
        self._codes_by_group_id: dict[str | None, int] = {None: 0}
        self._codes = np.zeros(0, np.int64)  # by row; unlike `by_row`, it numbers groups of one item too
        self._build_arrays()

    def sync_with_catalogue(self) -> None:
        topic = self._catalogue.topic
        if self._synced_version == topic.version:
            return
        self.release_rows.add_new_rows()
        if self._merged_items or self._catalogue.has_attribute("group_id"):
            previous_row_count, row_count = len(self._codes), len(topic.item_ids)
            rows = topic.find_record_changes(self._synced_version) if previous_row_count else np.arange(row_count)
            codes = np.fromiter(map(self._read_code, rows.tolist()), np.int64, len(rows))
            self._codes = np.pad(self._codes, (0, row_count - previous_row_count))
            if row_count > previous_row_count or (self._codes[rows] != codes).any():
                self._codes[rows] = codes
                self._build_arrays()
                if self._index:
                    siblings = SiblingIndices(topic.rows, self._sibling_indices)
                    self._index.siblings = siblings if self.has_groups else None
        self._synced_version = topic.version

    def get_rows(self, item_ids: Sequence[str]) -> Ints:
        return np.fromiter(map(self._catalogue.rows.get, item_ids, repeat(0)), np.int64, len(item_ids))

    def get_group(self, item_id: str) -> int:
        return self.by_row.item(self._catalogue.rows.get(item_id, 0)) if self.has_groups else 0

    def get_groups(self, rows: Ints) -> Ints:
        return self.by_row[rows] if self.has_groups else np.zeros_like(rows)

    def get_session_counts(self, rows: Ints) -> Ints:
        """Return the number of training sessions of the item at each of `rows`, without those of its siblings."""
        counts = self._session_counts[self.release_rows.item_indices]
        counts[self._merged_rows] = self._merged_counts
        return counts[rows]

    def has_known_member(self, rows: Ints) -> Mask:
        """Return whether the item at each of `rows` is in a group of which the release knows any member."""
        return self._known_sizes[self.get_groups(rows)] > 0

    def find_best_rows(self, eligible_mask: Mask) -> Ints:
        """Return, by group, the row of its best member in `eligible_mask`, or 0."""
        rows, best_rows = self.members[eligible_mask[self.members]], np.zeros(len(self.starts) - 1, np.int64)
        rows = rows[np.diff(self.by_row[rows], prepend=0) > 0]
        best_rows[self.by_row[rows]] = rows
        return best_rows

    def list_known_members(self, groups: Ints, max_count: int | None = None) -> tuple[Ints, Ints]:
        """Return the item indices of up to `max_count` known members of each of `groups`, and the count of each."""
        counts = self._known_sizes[groups].clip(0, max_count)
        offsets = np.repeat(self._known_starts[groups] - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        return self._known_members[offsets], counts

    def get_primary_ids(self, item_ids: list[str]) -> list[str]:
        """Replace each variant in `item_ids` with the primary item of its group."""
        self.sync_with_catalogue()
        if not self.has_groups:
            return item_ids
        rows, row_item_ids = self._primary_rows[self.by_row[self.get_rows(item_ids)]].tolist(), self._catalogue.item_ids
        return [row_item_ids[row] if row else item_id for item_id, row in zip(item_ids, rows, strict=True)]

    def get_primary_lists(self, lists: Sequence[Collection[str]]) -> list[list[str]]:
        """Apply `get_primary_ids` to each of `lists`."""
        item_ids = iter(self.get_primary_ids(list(chain.from_iterable(lists))))
        return [list(islice(item_ids, len(each))) for each in lists]

    def get_primary_id(self, item_id: str) -> str:
        self.sync_with_catalogue()
        return self._catalogue.item_ids[self._primary_rows[group]] if (group := self.get_group(item_id)) else item_id

    def select_variants(self, item_id: str, item_ids: Collection[str]) -> list[str]:
        """Return those of `item_ids` that are `item_id` or its siblings."""
        self.sync_with_catalogue()
        if group := self.get_group(item_id):
            return [each for each in item_ids if self.get_group(each) == group]
        return [item_id] if item_id in item_ids else []

    def convert_to_primary_items(self, ranked: RankedBatch) -> RankedBatch:
        """Return `ranked` with primary items in place of variants, so that a hit on any sibling counts."""
        if not self.has_groups:
            return ranked
        extra_item_ids = self.get_primary_ids(ranked.extra_item_ids)
        extra_indices = self.release_rows.item_indices[self.get_rows(extra_item_ids)]
        extra_indices = np.append(0, np.where(extra_indices > 0, extra_indices, ~np.arange(len(extra_indices))))

        def convert_indices(indices: Ints) -> Ints:
            return self._primary_indices[indices.clip(0)] + extra_indices[(-indices).clip(0)]

        release_indices = ranked.release_item_indices
        return replace(
            ranked,
            item_indices=convert_indices(ranked.item_indices),
            extra_item_ids=extra_item_ids,
            release_item_indices=None if release_indices is None else convert_indices(release_indices),
        )

    def _read_code(self, row: int) -> int:
        """A withdrawn variant stays in its group, and so does a merged one until its record names another."""
        group_id = get_group_id(self._catalogue.get_row_metadata(row))
        if not (group_id := group_id or self._catalogue.topic.withdrawn_group_ids.get(row)):
            group_id = self._merged_items[row].group_id if row in self._merged_items else None
        return self._codes_by_group_id.setdefault(group_id, len(self._codes_by_group_id))

    def _build_arrays(self) -> None:
        is_shared = np.bincount(self._codes, minlength=1) > 1
        is_shared[0] = False
        group_count, item_indices = int(is_shared.sum()) + 1, self.release_rows.item_indices
        self.has_groups = group_count > 1
        self.by_row: Ints = (is_shared.cumsum() * is_shared)[self._codes]
        # The members of group g are the rows `members[starts[g] : starts[g + 1]]`, with the most popular first.
        # In a tie, a known one comes first.
        rows = np.flatnonzero(self.by_row)
        counts = 2 * self.get_session_counts(rows) + (item_indices[rows] > 0) if self.has_groups else rows
        self.members: Ints = rows[((self.by_row[rows] << 32) - counts).argsort(kind="stable")]
        self.starts: Ints = self.by_row[self.members].searchsorted(np.arange(group_count + 1))
        self.merged_mask = np.zeros(len(self.by_row), np.bool_)  # by row; a merged item stands for its whole group
        self.merged_mask[self._merged_rows if self.has_groups else rows] = True
        known_rows = self.members[item_indices[self.members] > 0]
        keys = (self.by_row[known_rows] << 32) - self._session_counts[item_indices[known_rows]]
        known_rows = known_rows[keys.argsort(kind="stable")]
        self._known_members = item_indices[known_rows]
        self._known_sizes = np.bincount(self.by_row[known_rows], minlength=group_count)
        self._known_starts = self._known_sizes.cumsum() - self._known_sizes
        known_groups = np.flatnonzero(self._known_sizes)
        # How many of the release's items there are for each group or ungrouped item.
        item_count = max(1, len(self._session_counts) - 1)
        self.mean_known_size = item_count / (item_count - len(known_rows) + len(known_groups))
        self._primary_rows = np.append(0, self.members[self.starts[1:-1]])  # by group
        self._primary_rows[known_groups] = known_rows[self._known_starts[known_groups]]
        self._build_sibling_indices(rows)

    def _build_sibling_indices(self, grouped_rows: Ints) -> None:
        item_indices, counts = self.release_rows.item_indices, self._session_counts
        own, primary = item_indices[grouped_rows], item_indices[self._primary_rows[self.by_row[grouped_rows]]]
        self._sibling_indices = np.zeros(len(self.by_row), np.int64)  # by row
        is_rare = (own == 0) | (counts[own] < MIN_SESSION_FRACTION * counts[primary])
        self._sibling_indices[grouped_rows] = primary * is_rare
        self._primary_indices = np.arange(len(counts) if self.has_groups else 1)  # by item index
        self._primary_indices[own], self._primary_indices[0] = primary, 0

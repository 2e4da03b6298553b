"""The rule `same_as_current`: each query is limited to a pool, the items that share values with its item in view."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import chain

import numpy as np

from nextpick.serving.catalogue.attribute_values import list_rule_values
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.online.counts import PopularityRanking
from nextpick.serving.retrieval.base import ItemFilter
from nextpick.utils.arrays import Ints, Mask

MAX_CACHED_FILTERS = 128
# The total size of the cached filters and of the cached pools, as multiples of the catalogue's size.
FILTER_CACHE_FACTOR, POOL_CACHE_FACTOR = 2, 16

PoolKey = tuple[tuple[str, tuple[str | float, ...]], ...]  # each attribute's name, and the values that match


class ItemPool:
    def __init__(self, rows: Ints, groups: ItemGroups, row_item_ids: Sequence[str]) -> None:
        """`rows` are the catalogue rows of its eligible items, in ascending order."""
        self.rows, self._groups, self._row_item_ids = rows, groups, row_item_ids
        item_indices = groups.release_rows.item_indices[rows]
        is_represented = item_indices > 0
        if groups.has_groups:
            # Any known member of a group can stand for the variant that is in the pool.
            row_groups = groups.by_row[rows]
            members, _ = groups.list_known_members(np.unique(row_groups))
            item_indices = np.append(item_indices[row_groups == 0], members)
            is_represented |= groups.has_known_member(rows)
        self.item_indices = item_indices[item_indices > 0]
        self.has_new_items = not is_represented.all()  # which only backfill and exploration can recommend

    @cached_property
    def item_ids(self) -> dict[str, None]:
        """Its items, with the most popular in training first."""
        rows = self.rows[(-self._groups.get_session_counts(self.rows)).argsort(kind="stable")]
        return dict.fromkeys(map(self._row_item_ids.__getitem__, rows.tolist()))

    def has_row(self, row: int) -> bool:
        index = self.rows.searchsorted(row)
        return bool(index < len(self.rows) and self.rows[index] == row)

    def iter_backfill_items(self, trending: PopularityRanking) -> Iterator[tuple[str, float]]:
        item_ids = self.item_ids
        return chain((each for each in trending if each[0] in item_ids), ((item_id, 0.0) for item_id in item_ids))


class ItemPools:
    """The pools of one `CompiledRules`. It keeps what a stock update leaves valid in `previous`."""

    def __init__(
        self,
        attribute_names: Sequence[str],
        market: str | None,
        eligible_mask: Mask,
        catalogue: ReleaseCatalogue,
        groups: ItemGroups,
        previous: ItemPools | None,
    ) -> None:
        self._attribute_names, self._market, self._eligible_mask = attribute_names, market, eligible_mask
        self._catalogue, self._groups, self._index_version = catalogue, groups, catalogue.get_index_version(market)
        self._pools: dict[PoolKey, ItemPool] = {}
        # Retrievers cache a gathered embedding table for each filter object.
        self._filters: dict[bytes, ItemFilter] = previous._filters if previous else {}
        self._keys_by_row: dict[int, PoolKey] = {}
        self._matching_rows: dict[PoolKey, Ints] = {}  # eligible or not
        self._matching_row_count = 0
        if previous and previous._index_version == self._index_version:
            self._keys_by_row, self._matching_rows = previous._keys_by_row, previous._matching_rows
            self._matching_row_count = previous._matching_row_count

    def get_pool(self, item_id: str) -> ItemPool | None:
        """Return the pool for `item_id` in view, or None if that item has none of the attributes."""
        row = self._catalogue.rows.get(item_id, 0)
        # An empty key is read again: with no pool there may be no value index, whose version would show a change.
        if not (key := self._keys_by_row.get(row)):
            key = self._keys_by_row[row] = self._read_key(item_id)
        if key and key not in self._pools:
            rows = self._find_matching_rows(key)
            self._pools[key] = ItemPool(rows[self._eligible_mask[rows]], self._groups, self._catalogue.item_ids)
        return self._pools.get(key)

    def get_item_filter(self, pool: ItemPool) -> ItemFilter:
        key, item_count = pool.item_indices.tobytes(), len(self._groups.release_rows.catalogue_rows)
        if (item_filter := self._filters.pop(key, None)) is None:
            while len(self._filters) >= MAX_CACHED_FILTERS or (
                sum(len(each.item_indices) for each in self._filters.values()) > FILTER_CACHE_FACTOR * item_count
            ):
                del self._filters[next(iter(self._filters))]
            mask = np.zeros(item_count, np.bool_)
            mask[pool.item_indices] = True
            item_filter = ItemFilter(mask)
        self._filters[key] = item_filter  # the least recently used comes first
        return item_filter

    def _read_key(self, item_id: str) -> PoolKey:
        return tuple(
            (name, values)
            for name in self._attribute_names
            if (values := list_rule_values(name, self._catalogue.get_value(item_id, name, self._market)))
        )

    def _find_matching_rows(self, key: PoolKey) -> Ints:
        if key not in self._matching_rows:
            if self._matching_row_count > POOL_CACHE_FACTOR * len(self._eligible_mask):
                self._matching_rows, self._pools, self._matching_row_count = {}, {}, 0
            self._matching_rows[key] = np.flatnonzero(self._catalogue.match_filter(dict(key), self._market))
            self._matching_row_count += len(self._matching_rows[key])
        return self._matching_rows[key]

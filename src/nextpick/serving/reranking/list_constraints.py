"""The limits that differ from query to query: one variant of each group, no excluded group, and the item pool."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
from numba import boolean, float32, int64

from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.reranking.item_pools import ItemPool
from nextpick.serving.retrieval.base import ScoredItems
from nextpick.utils.arrays import Floats, Ints, Mask, unflatten_rows
from nextpick.utils.jit import compile_eagerly, readonly_array

MAX_EXCLUDED_MEMBERS = 64  # of one group, in retrieval; `select_items` drops the others
NO_POOL = -1
_INTS, _INT_ROWS, _MASK = readonly_array(int64, 1), readonly_array(int64), readonly_array(boolean, 1)


@dataclass(frozen=True)
class ListConstraints:
    groups: ItemGroups
    row_item_ids: Sequence[str]
    eligible_mask: Mask  # by catalogue row
    excluded_groups: Ints  # [batch, any], padded with 0
    pools: Sequence[ItemPool | None]

    def select_rows(self, rows: Ints) -> ListConstraints:
        pools = [self.pools[row] for row in rows.tolist()]
        return replace(self, excluded_groups=self.excluded_groups[rows], pools=pools)

    def list_excluded_members(self) -> Ints:
        """Return [batch, any] item indices of the known members of each query's excluded groups."""
        members, counts = self.groups.list_known_members(self.excluded_groups.ravel(), MAX_EXCLUDED_MEMBERS)
        return unflatten_rows(members, counts.reshape(self.excluded_groups.shape).sum(axis=1), np.int32)

    def drop_items(self, scored: ScoredItems, width: int) -> ScoredItems:
        """Return the first `width` of the release's items in `scored` that `select_items` would keep or replace."""
        return self._run_kernel(scored, [], width)[0]

    def select_items(self, scored: ScoredItems, extra_item_ids: list[str], width: int) -> ScoredItems:
        """Return the first `width` allowed items of each row, with the variant to show for each group.

        The index -n stands for `extra_item_ids[n - 1]`. Variants that the release lacks are appended to that list.
        """
        selected, substitute_rows = self._run_kernel(scored, extra_item_ids, width)
        if len(rows := substitute_rows[is_substituted := substitute_rows > 0]):
            rows, inverse = np.unique(rows, return_inverse=True)
            indices = self.groups.release_rows.item_indices[rows]
            new_rows = rows[is_new := indices == 0].tolist()
            indices[is_new] = ~np.arange(len(extra_item_ids), len(extra_item_ids) + len(new_rows))
            extra_item_ids += map(self.row_item_ids.__getitem__, new_rows)
            selected.item_indices[is_substituted] = indices[inverse]
        return selected

    def allow_additions(self, rows: Ints, item_ids: list[str], lists: Ints, extra_item_ids: list[str]) -> Mask:
        """Return whether each of `item_ids` may join the row of `lists` that `rows` gives for it."""
        if not item_ids:
            return np.zeros(0, np.bool_)
        item_rows, get_groups = self.groups.get_rows(item_ids), self.groups.get_groups
        pairs = zip(map(self.pools.__getitem__, rows.tolist()), item_rows.tolist(), strict=True)
        is_allowed = np.array([pool is None or pool.has_row(item_row) for pool, item_row in pairs], np.bool_)
        if (item_groups := get_groups(item_rows)).any():
            # Only new groups are explored, so their listed members have negative indices.
            listed_groups = np.append(0, get_groups(self.groups.get_rows(extra_item_ids)))[(-lists[rows]).clip(0)]
            used_groups = np.hstack([listed_groups, self.excluded_groups[rows]])
            is_allowed &= (item_groups == 0) | (used_groups != item_groups[:, None]).all(axis=1)
        return is_allowed

    def find_exhausted_rows(self) -> Mask:
        """Return, by query, whether the models rank its whole pool, so that backfill has nothing to add."""
        return np.array([pool is not None and not pool.has_new_items for pool in self.pools], np.bool_)

    @cached_property
    def _pool_arrays(self) -> tuple[Ints, Ints]:
        """The rows of all pools, and for each query the start and the end of its own, or NO_POOL."""
        bounds: dict[ItemPool | None, tuple[int, int]] = {None: (NO_POOL, NO_POOL)}
        pool_rows, end = [np.zeros(0, np.int64)], 0
        for pool in filter(None, distinct_pools := dict.fromkeys(self.pools)):
            bounds[pool] = end, (end := end + len(pool.rows))
            pool_rows.append(pool.rows)
        if distinct_pools.keys() <= {None}:
            return pool_rows[0], np.full((len(self.pools), 2), NO_POOL)
        return np.concatenate(pool_rows), np.array([bounds[pool] for pool in self.pools], np.int64)

    def _run_kernel(self, scored: ScoredItems, extra_item_ids: list[str], width: int) -> tuple[ScoredItems, Ints]:
        groups, shape = self.groups, (len(self.pools), width)
        selected = ScoredItems(np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32))
        substitute_rows = np.zeros(shape, np.int64)
        _select_items(
            np.ascontiguousarray(scored.item_indices, np.int64),
            np.ascontiguousarray(scored.scores, np.float32),
            groups.release_rows.catalogue_rows,
            groups.get_rows(extra_item_ids),
            self.eligible_mask,
            groups.merged_mask,
            groups.by_row,
            groups.starts,
            groups.members,
            self.excluded_groups,
            *self._pool_arrays,
            *selected,
            substitute_rows,
        )
        return selected, substitute_rows


def find_excluded_groups(groups: ItemGroups, excluded_item_ids: Sequence[Collection[str]]) -> Ints:
    """Return [batch, any] distinct groups of each query's `excluded_item_ids`, padded with 0."""
    query_count = len(excluded_item_ids)
    if not groups.has_groups:
        return np.zeros((query_count, 0), np.int64)
    item_groups = groups.by_row[groups.get_rows(list(chain.from_iterable(excluded_item_ids)))]
    query_indices = np.repeat(np.arange(query_count), np.fromiter(map(len, excluded_item_ids), np.int64, query_count))
    pairs = np.sort((query_indices << 32 | item_groups)[item_groups > 0])
    query_indices, item_groups = np.divmod(pairs[np.diff(pairs, prepend=0) > 0], 1 << 32)
    return unflatten_rows(item_groups, np.bincount(query_indices, minlength=query_count), np.int64)


@compile_eagerly((_INTS, int64, int64, int64))
def _is_in_pool(pool_rows: Ints, start: int, end: int, row: int) -> bool:
    if start == NO_POOL:
        return True
    low, high = start, end
    while low < high:
        middle = (low + high) // 2
        if pool_rows[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low < end and pool_rows[low] == row


@compile_eagerly(
    (
        *(_INT_ROWS, readonly_array(float32), _INTS, _INTS, _MASK, _MASK, _INTS, _INTS, _INTS),
        *(_INT_ROWS, _INTS, _INT_ROWS, int64[:, ::1], float32[:, ::1], int64[:, ::1]),
    )
)
def _select_items(
    items: Ints,
    scores: Floats,
    catalogue_rows: Ints,
    extra_rows: Ints,
    eligible_mask: Mask,
    merged_mask: Mask,
    groups_by_row: Ints,
    starts: Ints,
    members: Ints,
    excluded_groups: Ints,
    pool_rows: Ints,
    pool_bounds: Ints,
    selected_items: Ints,
    selected_scores: Floats,
    substitute_rows: Ints,
) -> None:
    """Copy the allowed `items` and their `scores`. Where a sibling must stand in, its row goes to `substitute_rows`."""
    last_queries = np.zeros(len(starts), np.int32)  # by group: the last query that used it, plus 1
    for query in range(len(items)):
        for column in range(excluded_groups.shape[1]):
            last_queries[excluded_groups[query, column]] = query + 1
        start, end, count = pool_bounds[query, 0], pool_bounds[query, 1], 0
        for column in range(items.shape[1]):
            item = items[query, column]
            if item == 0 or count == selected_items.shape[1]:
                break
            row = catalogue_rows[item] if item > 0 else extra_rows[~item]
            selected_row, group = row, groups_by_row[row] if len(members) else 0
            is_allowed = _is_in_pool(pool_rows, start, end, row)
            if group:
                if last_queries[group] == query + 1:
                    continue
                last_queries[group] = query + 1
                is_allowed = is_allowed and eligible_mask[row] and not merged_mask[row]
                index = starts[group]
                while not is_allowed and index < starts[group + 1]:
                    selected_row, index = members[index], index + 1
                    is_allowed = eligible_mask[selected_row] and _is_in_pool(pool_rows, start, end, selected_row)
            if is_allowed:
                selected_items[query, count], selected_scores[query, count] = item, scores[query, column]
                substitute_rows[query, count] = selected_row if selected_row != row else 0
                count += 1

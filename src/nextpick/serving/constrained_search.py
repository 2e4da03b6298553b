"""Retrieval under `ListConstraints`: within each query's item pool, and deep enough to find distinct groups."""

from collections import defaultdict
from dataclasses import replace
from math import ceil

import numpy as np

from nextpick.serving.ensemble import EncodedQueryBatch, Ensemble
from nextpick.serving.reranking.compiled_rules import CompiledRules
from nextpick.serving.reranking.item_pools import ItemPool
from nextpick.serving.reranking.list_constraints import ListConstraints
from nextpick.serving.retrieval.base import ScoredItems
from nextpick.utils.arrays import pad_rows

MAX_OVERFETCH_FACTOR = 4  # times the list length, when the release knows several variants of a group
RETRY_FACTORS = 10, 50  # times the list length, when siblings still leave a list short
# A filtered search has a fixed cost for each pool. It pays off once a pool and its queries' scores exceed these.
MIN_FILTERED_POOL_SIZE, MIN_FILTERED_SCORE_COUNT = 256, 8192


def search_with_constraints(
    ensemble: Ensemble,
    encoded: EncodedQueryBatch,
    count: int,
    depth: int,
    overfetch_count: int,
    rules: CompiledRules,
    constraints: ListConstraints | None,
) -> ScoredItems:
    """Return up to `depth + overfetch_count` items for each query, and at least `count` if that many are eligible.

    No two are of one group. Each is eligible, or else one of its siblings is.
    """
    if not constraints:
        return ensemble.rank_items(encoded, depth, rules.item_filter, overfetch_count)
    if (excluded_members := constraints.list_excluded_members()).size:
        encoded = replace(encoded, excluded_items=np.hstack([encoded.excluded_items, excluded_members]))
    width, sibling_ratio = depth + overfetch_count, constraints.groups.mean_known_size - 1
    overfetch_count += ceil(count * min(2 * sibling_ratio, MAX_OVERFETCH_FACTOR))
    scored = _rank_items(ensemble, encoded, depth, overfetch_count, rules, constraints)
    if not sibling_ratio:
        return scored
    selected, rows = constraints.drop_items(scored, width), np.arange(len(encoded))
    is_truncated = scored.item_indices[:, count - 1] > 0  # an index may find fewer than the overfetched items
    for retry_depth in (count * factor for factor in RETRY_FACTORS if count * factor > depth):
        if not len(rows := rows[is_truncated & (selected.item_indices[rows, count - 1] == 0)]):
            break
        row_constraints = constraints.select_rows(rows)
        scored = _rank_items(ensemble, encoded.select_rows(rows), retry_depth, 0, rules, row_constraints)
        selected.item_indices[rows], selected.scores[rows] = row_constraints.drop_items(scored, width)
        is_truncated = scored.item_indices[:, -1] > 0
    return selected


def _rank_items(
    ensemble: Ensemble,
    encoded: EncodedQueryBatch,
    count: int,
    overfetch_count: int,
    rules: CompiledRules,
    constraints: ListConstraints,
) -> ScoredItems:
    if not rules.pools:
        return ensemble.rank_items(encoded, count, rules.item_filter, overfetch_count)
    shape = len(encoded), count + overfetch_count
    result = ScoredItems(np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32))
    rows_by_pool: defaultdict[ItemPool | None, list[int]] = defaultdict(list)
    for row, pool in enumerate(constraints.pools):
        rows_by_pool[pool].append(row)
    # Small pools are scored in full, together with those of similar size, since they are padded to the largest.
    pools_by_size: defaultdict[int, list[ItemPool]] = defaultdict(list)
    for pool, rows in rows_by_pool.items():
        size = len(pool.item_indices) if pool else 0
        if pool and (size < MIN_FILTERED_POOL_SIZE or size * len(rows) < MIN_FILTERED_SCORE_COUNT):
            pools_by_size[(size // 32).bit_length()].append(pool)
            continue
        item_filter = rules.pools.get_item_filter(pool) if pool else rules.item_filter
        scored = ensemble.rank_items(encoded.select_rows(np.array(rows)), count, item_filter, overfetch_count)
        _copy_rows(scored, rows, result)
    for pools in pools_by_size.values():
        rows = [row for pool in pools for row in rows_by_pool[pool]]
        candidates = pad_rows([pool.item_indices for pool in pools], np.int64)
        candidates = candidates.repeat([len(rows_by_pool[pool]) for pool in pools], axis=0)
        _copy_rows(ensemble.rank_candidates(encoded.select_rows(np.array(rows)), candidates, shape[1]), rows, result)
    return result


def _copy_rows(source: ScoredItems, rows: list[int], target: ScoredItems) -> None:
    width = source.item_indices.shape[1]
    target.item_indices[rows, :width], target.scores[rows, :width] = source

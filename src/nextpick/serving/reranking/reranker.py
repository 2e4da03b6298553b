"""Turns a model's ranking into the list that is sent: pins, boosts, caps, exploration, and backfill."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from math import ceil

import numpy as np

from nextpick.serving.batches import FALLBACK_MODEL, ItemIdTable, RankedBatch
from nextpick.serving.catalogue.cold_start import NO_EXPLORATION_ITEMS, ColdStartItems, ExplorationItems
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.query_chunks import QueryChunk
from nextpick.serving.reranking.compiled_rules import CompiledRules
from nextpick.serving.reranking.list_constraints import ListConstraints
from nextpick.serving.reranking.trending import TrendingItems
from nextpick.serving.retrieval.base import ScoredItems
from nextpick.utils.arrays import Int32s, Ints

MAX_BACKFILL_ATTEMPTS = 5000  # bounds the cost of an `at_most` rule that no list can meet


@dataclass(slots=True)
class CandidateBatch:
    """The models' ranking for each query. It is longer than the final list if rules reorder it."""

    scored: ScoredItems
    models: list[str]
    recent_items: Int32s
    extended_rows: dict[int, ScoredItems] = field(default_factory=dict)  # longer rankings, where caps need them
    extra_item_ids: list[str] = field(default_factory=list)  # as in `RankedBatch`, like the next field
    release_item_indices: Ints | None = None

    @classmethod
    def create_empty(cls, query_count: int, count: int) -> CandidateBatch:
        scored = ScoredItems(np.zeros((query_count, count), np.int64), np.zeros((query_count, count), np.float32))
        return cls(scored, [FALLBACK_MODEL] * query_count, np.zeros((query_count, 2), np.int32))

    def get_row(self, row: int) -> ScoredItems:
        """Return the ranking of one query, without padding."""
        item_indices, scores = self.extended_rows.get(row) or (self.scored.item_indices[row], self.scored.scores[row])
        length = np.count_nonzero(item_indices)
        return ScoredItems(item_indices[:length], scores[:length])

    def list_item_ids(self, item_indices: Ints, known_ids: ItemIdTable) -> list[str]:
        """Return the ids of `item_indices`, which are from one row."""
        item_ids = known_ids.ids.take(item_indices.clip(0)).tolist()
        for rank in np.flatnonzero(item_indices < 0).tolist() if self.extra_item_ids else ():
            item_ids[rank] = self.extra_item_ids[~item_indices[rank]]
        return item_ids


class Reranker:
    def __init__(
        self,
        release: LoadedRelease | None,
        cold_start: ColdStartItems | None,
        trending: TrendingItems,
        explore_fraction: float,
        seed: int,
    ) -> None:
        self._release, self._cold_start, self._trending = release, cold_start, trending
        self._item_ids = release.item_ids if release else ItemIdTable(())
        self._explore_fraction, self._random = explore_fraction, np.random.default_rng(seed)

    def apply_rules(
        self,
        chunk: QueryChunk,
        candidates: CandidateBatch,
        count: int,
        rules: CompiledRules,
        constraints: ListConstraints | None,
    ) -> RankedBatch:
        """`candidates` already meet `constraints`, which here apply to what the rules add."""
        excluded_item_ids = chunk.excluded_item_ids
        ranked = RankedBatch(
            item_indices=candidates.scored.item_indices[:, :count].copy(),
            scores=candidates.scored.scores[:, :count].astype(np.float64, "C"),
            models=candidates.models,
            candidate_counts=np.full(len(excluded_item_ids), count),
            recent_items=candidates.recent_items,
            item_ids=self._item_ids,
            extra_item_ids=candidates.extra_item_ids.copy(),
            release_item_indices=candidates.release_item_indices,
        )
        has_new_items = self._explore_fraction and self._cold_start and self._cold_start.has_items
        exploration = rules.get_exploration_items() if has_new_items else NO_EXPLORATION_ITEMS
        exploration_indices = self._select_exploration_items(ranked, count, exploration)
        is_short = ranked.item_indices[:, -1] == 0
        if constraints:
            rows, columns = exploration_indices.nonzero()
            item_ids = [exploration.item_ids[n] for n in exploration_indices[rows, columns].tolist()]
            lists, extra_item_ids = ranked.item_indices, ranked.extra_item_ids
            exploration_indices[rows, columns] *= constraints.allow_additions(rows, item_ids, lists, extra_item_ids)
        if constraints and rules.pools:
            ranked.candidate_counts = np.count_nonzero(ranked.item_indices, axis=1)
            is_short &= ~constraints.find_exhausted_rows() | (ranked.candidate_counts == 0)
        # Most lists are full and unaffected by rules, and those never leave their arrays.
        for row in range(len(ranked)) if rules.pins or rules.reorders else is_short.nonzero()[0].tolist():
            new_item_ids = [exploration.item_ids[n] for n in exploration_indices[row, ::-1].tolist() if n]
            row_rules = rules.restrict_to_pool(constraints.pools[row]) if constraints else rules
            self._rerank_row(ranked, row, chunk, candidates, new_item_ids, row_rules)
            exploration_indices[row] = 0
        if exploration_indices.size:
            self._insert_exploration_items(
                ranked, exploration_indices, exploration.item_ids, excluded_item_ids, candidates.extra_item_ids
            )
        return ranked

    def _select_exploration_items(self, ranked: RankedBatch, count: int, exploration: ExplorationItems) -> Ints:
        """Return indices into `exploration.item_ids` for the last ranks of each list, starting from its end.

        They are the new items whose proxy is the item in view or a recommended item.
        """
        fraction = self._explore_fraction if exploration.item_ids else 0
        selected = np.zeros((len(ranked), ceil(count * fraction)), np.int64)
        if not selected.size:
            return selected
        by_proxy, unmatched = exploration.by_proxy, exploration.unmatched
        candidates = by_proxy.take(np.hstack([ranked.recent_items[:, :1], ranked.item_indices.clip(0)]))
        for column in range(selected.shape[1]):
            if column:
                candidates[candidates == selected[:, column - 1, None]] = 0
            selected[:, column] = candidates[np.arange(len(ranked)), (candidates > 0).argmax(axis=1)]
        if remainder := count * fraction % 1:
            selected[self._random.random(len(ranked)) >= remainder, -1] = 0
        if unmatched:
            # An item with no proxy gets that fraction of the lists, not of their ranks.
            selected[(self._random.random(len(ranked)) < fraction) & (ranked.item_indices[:, 0] != 0), -1] = unmatched
        return selected

    def _insert_exploration_items(
        self,
        ranked: RankedBatch,
        exploration_indices: Ints,
        new_item_ids: Sequence[str],
        excluded_item_ids: Sequence[Collection[str]],
        online_item_ids: Sequence[str],
    ) -> None:
        rows, columns = exploration_indices.nonzero()
        item_ids = [new_item_ids[n] for n in exploration_indices[rows, columns].tolist()]
        pairs = zip(item_ids, rows.tolist(), strict=True)
        is_allowed = np.array([item_id not in excluded_item_ids[row] for item_id, row in pairs], np.bool_)
        if online_item_ids:  # the online ranker may have listed the item already
            indices = {item_id: ~index for index, item_id in enumerate(online_item_ids)}
            listed = np.array([indices.get(item_id, 0) for item_id in item_ids], np.int64)
            is_allowed &= (ranked.item_indices[rows] != listed[:, None]).all(axis=1)
        extra_indices = ~np.arange(len(rows)) - len(ranked.extra_item_ids)
        ranked.item_indices[rows[is_allowed], ~columns[is_allowed]] = extra_indices[is_allowed]
        ranked.extra_item_ids += item_ids

    def _rerank_row(
        self,
        ranked: RankedBatch,
        row: int,
        chunk: QueryChunk,
        candidates: CandidateBatch,
        new_item_ids: list[str],
        rules: CompiledRules,
    ) -> None:
        """Rewrite one list: pins, then the boosted candidates, then `new_item_ids`, then backfill."""
        count, (item_indices, scores) = ranked.item_indices.shape[1], candidates.get_row(row)
        excluded_item_ids = chunk.excluded_item_ids[row]
        ordered = [*rules.pins, *rules.apply_boosts(candidates.list_item_ids(item_indices, self._item_ids))]
        head = rules.select_within_caps(ordered, excluded_item_ids, count - len(new_item_ids)) if new_item_ids else []
        popularity: dict[str, float] = {}
        backfill = rules.iter_backfill_items(self._trending.get_ranking(chunk.queries[row].market))
        if rules.groups.has_groups:
            backfill = ((rules.select_variant(item_id), score) for item_id, score in backfill)
        backfill_ids = (item_id for item_id, score in backfill if popularity.setdefault(item_id, score) >= 0)
        all_item_ids = chain(head, new_item_ids, ordered, islice(backfill_ids, MAX_BACKFILL_ATTEMPTS))
        item_ids = rules.select_within_caps(all_item_ids, excluded_item_ids, count)
        ranked.candidate_counts[row] = min(count, len(scores))
        if len(scores):
            # Scores only order a list, so they stay at their ranks when items move. Backfill repeats the last.
            ranked.scores[row] = scores.take(np.arange(count), mode="clip")
        else:
            ranked.models[row] = FALLBACK_MODEL
            ranked.scores[row, : len(item_ids)] = sorted((popularity.get(n, 1.0) for n in item_ids), reverse=True)
        ranked.item_indices[row] = 0
        ranked.item_indices[row, : len(item_ids)] = self._index_items(item_ids, ranked.extra_item_ids)

    def _index_items(self, item_ids: list[str], extra_item_ids: list[str]) -> Ints:
        """Return the indices of `item_ids`, appending those that the release lacks to `extra_item_ids`."""
        indices = self._release.index.get_item_indices(item_ids) if self._release else np.zeros(len(item_ids), np.int64)
        for rank in (indices == 0).nonzero()[0].tolist():
            extra_item_ids.append(item_ids[rank])
            indices[rank] = -len(extra_item_ids)
        return indices

"""The online ranker: reorders a release's candidates together with those from the live counts."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.candidates import (
    POPULAR_CANDIDATE_COUNT,
    RELEASE_CANDIDATE_COUNT,
    RankerQueries,
    SlotMaps,
    find_new_item_rows,
)
from nextpick.serving.online.count_tables import LATER, RECENT
from nextpick.serving.online.counts import OnlineCounts, find_largest
from nextpick.serving.online.features import Candidates, build_candidates
from nextpick.serving.online.model import RankerModel
from nextpick.serving.online.observations import CONTEXT_LENGTH, list_recent_item_ids
from nextpick.serving.online.trainer import RankerTrainer
from nextpick.serving.reranking.compiled_rules import CompiledRules
from nextpick.serving.reranking.reranker import CandidateBatch
from nextpick.serving.retrieval.base import ScoredItems
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask, split_into_chunks

ONLINE_MODEL = "online"  # the `model` of a list that the release contributed nothing to
SCORING_BATCH_SIZE = 32  # queries, whose features then stay in the CPU cache
POPULAR_POOL_SIZE = 8 * POPULAR_CANDIDATE_COUNT  # rules may filter out most of them
SLOTS_PER_POOL_REFRESH = 200  # the pool is rebuilt after one observation for this many slots


class OnlineRanker:
    def __init__(
        self,
        counts: OnlineCounts,
        release: LoadedRelease,
        catalogue: ReleaseCatalogue,
        groups: ItemGroups,
        model: RankerModel,
        count: int,
    ) -> None:
        self._model, self._counts, self._release, self._catalogue = model, counts, release, catalogue
        self._groups, self._trainer = groups, RankerTrainer(model, count)
        slot_count, no_items = len(counts.allocation_numbers), np.zeros(0, np.bool_)
        item_indices, catalogue_rows, columns = np.zeros((3, slot_count), np.int32)
        slots = np.zeros(len(release.item_ids), np.int32)
        self._maps = SlotMaps(item_indices, slots, catalogue_rows, no_items, no_items, columns)
        self._synced_allocation_count, self._synced_row_count = 0, len(catalogue.item_ids)
        self._has_new_items = False  # whether the counts have had an item that the release lacks
        self._popular_slots, self._popular_observation_count = np.zeros(0, np.int32), 0

    @property
    def is_active(self) -> bool:
        """Whether it orders the lists, as it does while that beats the release alone."""
        return self._model.gain.is_active

    def rank_candidates(
        self,
        queries: Sequence[RecommendationQuery],
        excluded_item_ids: Sequence[Collection[str]],
        candidates: CandidateBatch,
        rules: CompiledRules,
        count: int,
    ) -> CandidateBatch:
        """Return `candidates`, with a new ranking of the same length where that is better. Learn from the stream.

        `candidates` must have at least RELEASE_CANDIDATE_COUNT columns.
        """
        maps, sampled_rows = self._sync_maps(rules), self._trainer.sample_rows(queries)
        served_rows = self._select_served_rows(queries, maps)
        if served_rows or sampled_rows:
            is_served, is_sampled = np.zeros((2, len(queries)), np.bool_)
            is_served[served_rows] = is_sampled[sampled_rows] = True
            rows = np.flatnonzero(is_served | is_sampled)
            inputs = self._encode_queries(queries, excluded_item_ids, candidates.scored, rows.tolist())
            keys, scores = self._score_queries(inputs, maps, is_sampled[rows])
            if served_rows:
                mask = is_served[rows]
                candidates = self._sort_candidates(candidates, served_rows, keys[mask], scores[mask], count)
        if queries[0].cache_row:
            self._trainer.learn_batch(queries, sampled_rows, self._get_keys)
        return candidates

    def _select_served_rows(self, queries: Sequence[RecommendationQuery], maps: SlotMaps) -> list[int]:
        """An inactive ranker still answers next to new items, which are too rare to show in its overall gain."""
        if self.is_active:
            return [row for row, query in enumerate(queries) if query.viewed or query.session]
        if not self._has_new_items:
            return []
        item_ids = [current.item_id if (current := query.current) else "" for query in queries]
        [slots] = self._counts.get_slots([self._groups.get_primary_ids(item_ids)])
        return find_new_item_rows(self._counts.tables, maps, slots).tolist()

    def _score_queries(self, queries: RankerQueries, maps: SlotMaps, is_sampled: Mask) -> tuple[Int32s, Floats]:
        """Return the key and the score of each candidate, and store the rows in `is_sampled` as examples."""
        all_keys, all_scores, popular_slots = [], [], self._get_popular_slots()
        for chunk in split_into_chunks(len(is_sampled), SCORING_BATCH_SIZE):
            chunk_queries = RankerQueries._make(values[chunk] for values in queries)
            keys, features = candidates = build_candidates(self._counts, maps, chunk_queries, popular_slots)
            scores = self._model.network.score_candidates(candidates)
            if (mask := is_sampled[chunk]).any():
                self._trainer.add_examples(Candidates(keys[mask], features[mask]), scores[mask])
            all_keys.append(keys)
            all_scores.append(scores)
        return np.concatenate(all_keys), np.concatenate(all_scores)

    def _encode_queries(
        self,
        queries: Sequence[RecommendationQuery],
        excluded_item_ids: Sequence[Collection[str]],
        scored: ScoredItems,
        rows: list[int],
    ) -> RankerQueries:
        recent_item_ids = [list_recent_item_ids(queries[row].session, CONTEXT_LENGTH) for row in rows]
        excluded_item_ids = [excluded_item_ids[row] for row in rows]
        if self._groups.has_groups:  # the counts know a group by its primary item
            recent_item_ids = self._groups.get_primary_lists(recent_item_ids)
            excluded_item_ids = self._groups.get_primary_lists(excluded_item_ids)
        return RankerQueries(
            self._counts.get_slots(recent_item_ids, min_width=2),
            self._counts.get_slots(excluded_item_ids),
            np.array([bool(queries[row].negative_items) for row in rows]),
            np.ascontiguousarray(scored.item_indices[rows, :RELEASE_CANDIDATE_COUNT]),
            np.ascontiguousarray(scored.scores[rows, :RELEASE_CANDIDATE_COUNT], np.float32),
        )

    def _sort_candidates(
        self, candidates: CandidateBatch, rows: list[int], keys: Int32s, scores: Floats, count: int
    ) -> CandidateBatch:
        """Replace `rows` with their best `keys`. Where those are too few, the release's ranking continues them."""
        release_items, release_scores = candidates.scored
        depth = release_items.shape[1]
        order = (-scores).argsort(axis=1)[:, :depth]
        best = ScoredItems(np.take_along_axis(keys, order, 1).astype(np.int64), np.take_along_axis(scores, order, 1))
        if depth > RELEASE_CANDIDATE_COUNT:
            best = append_items(best, release_items[rows, RELEASE_CANDIDATE_COUNT:])
        is_new = best.item_indices < 0
        slots, extra_indices = np.unique(-best.item_indices[is_new], return_inverse=True)
        best.item_indices[is_new] = ~extra_indices
        scored = ScoredItems(release_items.copy(), release_scores.copy())
        scored.item_indices[rows], scored.scores[rows] = (values[:, :depth] for values in best)
        models = candidates.models.copy()
        for row in np.flatnonzero(release_items[:, 0] == 0).tolist():  # if it stays empty, backfill renames it
            models[row] = ONLINE_MODEL
        return replace(
            candidates,
            scored=scored,
            models=models,
            extra_item_ids=[self._counts.item_ids[slot] for slot in slots.tolist()],
            release_item_indices=np.ascontiguousarray(release_items[:, :count]),
        )

    def _get_keys(self, item_ids: list[str]) -> Ints:
        item_ids = self._groups.get_primary_ids(item_ids)
        item_indices = self._release.index.get_item_indices(item_ids)
        return np.where(item_indices > 0, item_indices, -self._counts.get_slots([item_ids])[0])

    def _get_popular_slots(self) -> Int32s:
        counts = self._counts
        if (counts.observation_count - self._popular_observation_count) * SLOTS_PER_POOL_REFRESH > len(counts.item_ids):
            popularity = counts.tables.popularity[: len(counts.item_ids), LATER, RECENT]
            slots = find_largest(popularity, POPULAR_POOL_SIZE)
            slots = slots[counts.tables.visitor_tags[slots, 1] > 0]  # one visitor makes nothing popular
            self._popular_slots = slots[(-popularity[slots]).argsort()].astype(np.int32)
            self._popular_observation_count = counts.observation_count
        # Since the pool was built, a slot may have been freed or given to another item.
        return self._popular_slots[counts.tables.visitor_tags[self._popular_slots, 1] > 0]

    def _sync_maps(self, rules: CompiledRules) -> SlotMaps:
        """Look up the items that got a slot or a catalogue row since the last call."""
        counts, maps, rows = self._counts, self._maps, self._catalogue.rows
        if self._synced_allocation_count < counts.allocation_count:
            slots = np.flatnonzero(counts.allocation_numbers[: len(counts.item_ids)] > self._synced_allocation_count)
            item_ids = [counts.item_ids[slot] for slot in slots.tolist()]
            evicted_items = maps.item_indices[slots]
            is_reallocated = counts.allocation_numbers[maps.slots[evicted_items]] > self._synced_allocation_count
            maps.slots[evicted_items[is_reallocated]] = 0
            maps.item_indices[slots] = item_indices = self._release.index.get_item_indices(item_ids)
            maps.slots[item_indices], maps.slots[0] = slots, 0
            self._has_new_items |= not item_indices.all()
            maps.catalogue_rows[slots] = list(map(rows.get, item_ids, repeat(0)))
            self._synced_allocation_count = counts.allocation_count
        if added_ids := self._catalogue.item_ids[self._synced_row_count :]:
            maps.catalogue_rows[counts.get_slots([added_ids])[0]] = self._synced_row_count + np.arange(len(added_ids))
            self._synced_row_count += len(added_ids)
        known_item_mask = rules.item_filter.mask if rules.item_filter else maps.known_item_mask
        return maps._replace(known_item_mask=known_item_mask, new_item_mask=rules.new_item_mask)


def append_items(scored: ScoredItems, other_items: Ints) -> ScoredItems:
    """Continue each row of `scored` with those of `other_items` that it lacks. They repeat its lowest score."""
    items, scores = scored
    offsets = np.arange(len(items))[:, None] << 32
    is_duplicate = np.isin(offsets + other_items, offsets + items)
    lowest_scores = scores.min(axis=1, keepdims=True, where=items != 0, initial=np.inf)
    scores = np.hstack([np.where(items != 0, scores, lowest_scores), lowest_scores.repeat(other_items.shape[1], 1)])
    items = np.hstack([items, other_items * ~is_duplicate])
    order = (items == 0).argsort(axis=1, kind="stable")
    return ScoredItems(np.take_along_axis(items, order, 1), np.take_along_axis(scores, order, 1))

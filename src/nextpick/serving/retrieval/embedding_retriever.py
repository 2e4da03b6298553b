"""Retrieval over an item embedding table: an index or brute force finds candidates, which are then scored exactly."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec, SearchPlan
from nextpick.serving.retrieval import kernels
from nextpick.serving.retrieval.base import ItemFilter, ScoredItems, SearchBatch
from nextpick.serving.retrieval.brute_force import BruteForceSearch, FloatSearch, Int8Search
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, is_fixed_point
from nextpick.serving.retrieval.frequent_items import FrequentItems
from nextpick.serving.retrieval.quantized_search import QuantizedSearch
from nextpick.serving.retrieval.transition_boosts import TransitionBoosts
from nextpick.serving.retrieval.upper_bounds import VECTOR_WIDTH, UpperBoundIndex
from nextpick.serving.runtime import Backend, InferenceSession
from nextpick.storage.object_store import CorruptDataError
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask, copy_aligned, split_into_chunks

MAX_SUBSET_FRACTION = 0.15  # if fewer items are eligible, brute force over just those is fastest
MIN_INDEX_FRACTION = 0.5  # if fewer items are eligible, an index is of no use
MIN_NEIGHBOUR_FRACTION = 0.8  # of the neighbours that a filter would leave if it removed items at random
MIN_QUANTIZED_ITEM_COUNT = 150_000  # for fewer items, int8 brute force takes under 2 ms
SCORING_BATCH_SIZE = 24_000  # candidates, whose sort keys then stay in the CPU cache


class SearchPlans(NamedTuple):
    """`indexes` are ordered by list length. `brute_force` serves every query that none of them can."""

    indexes: Sequence[SearchPlan] = ()
    brute_force: SearchPlan = SearchPlan("float")
    allows_two_bits: bool = False  # whether `QuantizedSearch` may precede int8 brute force in a large catalogue
    aligns_embeddings: bool = False  # whether to spend a copy of the table on faster reads of its rows


FLOAT_SEARCH = SearchPlans()  # brute force in fp32, which needs no planning


def select_search_plans(component: ComponentSpec, exclude: str, exact: bool, backend: Backend) -> SearchPlans:
    """Return the fastest plans that the release measured as accurate under these settings."""
    plans = component.search_plans.get(exclude, [])
    int8_plan = next((plan for plan in plans if plan.method == "int8"), None)
    if not backend.uses_host_memory:
        # A GPU scores every item. Where 8 bits proved sufficient, 16 are.
        return SearchPlans(brute_force=SearchPlan("half" if int8_plan else "float"))
    if exact and not int8_plan:
        return FLOAT_SEARCH  # the upper bounds also have only 8 bits
    indexes = [replace(plan, exact=exact) for plan in plans if plan.method == "neighbours"]
    return SearchPlans(
        indexes, int8_plan or SearchPlan("float"), allows_two_bits=not exact, aligns_embeddings=bool(plans)
    )


class EmbeddingRetriever:
    """A `Retriever` whose score is the dot product of a query and an item embedding, plus any transition boost."""

    def __init__(self, files: ArtifactBundle, plans: SearchPlans, backend: Backend) -> None:
        self.plans, self._backend = plans, backend
        self.item_embeddings: ItemEmbeddings = files.read_array(artifacts.ITEM_EMBEDDINGS)
        if plans.aligns_embeddings:
            self.item_embeddings = copy_aligned(self.item_embeddings)
        item_count, method = len(self.item_embeddings), plans.brute_force.method
        self._all_items = np.arange(item_count) > 0
        self._transitions, self._boost_totals = TransitionBoosts(files, item_count), np.zeros(item_count, np.float32)
        self._float_graph = files[artifacts.FLOAT_SEARCH_GRAPH]
        self._subset_searches: WeakKeyDictionary[ItemFilter, BruteForceSearch] = WeakKeyDictionary()
        self._brute_force: BruteForceSearch
        if method == "int8":
            self._brute_force = Int8Search(files[artifacts.INT8_SEARCH_GRAPH], item_count)
            if (
                plans.allows_two_bits
                and item_count >= MIN_QUANTIZED_ITEM_COUNT
                and is_fixed_point(self.item_embeddings)
            ):
                self._brute_force = QuantizedSearch(self.item_embeddings, self._brute_force)
        else:
            self._brute_force = FloatSearch(self._float_session, backend, self.item_embeddings)
        if any(plan.exact for plan in plans.indexes):
            self._upper_bounds = UpperBoundIndex(files[artifacts.BOUND_GRAPH], self.item_embeddings)
        if any(plan.adds_frequent_items for plan in plans.indexes):
            self._frequent_items = FrequentItems(files, self.item_embeddings)
        if plans.indexes:
            self._neighbours = neighbours = files.read_array(artifacts.NEIGHBOURS)
            if not 0 <= neighbours.min() <= neighbours.max() < len(neighbours) == item_count:
                raise CorruptDataError(
                    f"{artifacts.NEIGHBOURS} has {len(neighbours)} rows, with indices from {neighbours.min()} to "
                    f"{neighbours.max()}; expected {item_count} rows, with indices below that."
                )

    def retrieve_candidates(
        self, batch: SearchBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        plan, length = next((plan for plan in self.plans.indexes if plan.count >= count), None), count + overfetch_count
        is_selective = item_filter and item_filter.eligible_fraction < MIN_INDEX_FRACTION
        if not plan or is_selective or (plan.exact and len(batch) < VECTOR_WIDTH):
            return self._search_brute_force(batch, length, item_filter)
        (item_indices, scores), is_uncertain = self._search_index(batch, plan, length, item_filter)
        item_indices, scores = item_indices[:, :length], scores[:, :length]
        if is_uncertain is not None and len(rows := np.flatnonzero(is_uncertain & (batch.session_items[:, 0] > 0))):
            item_indices[rows], scores[rows] = self._search_brute_force(batch.select_rows(rows), length, item_filter)
        return ScoredItems(item_indices, scores)

    def score_candidates(self, batch: SearchBatch, item_indices: Ints) -> Floats:
        return kernels.score_items(*self._get_scoring_inputs(batch, slice(None)), item_indices.astype(np.int32, "C"))

    @cached_property
    def _float_session(self) -> InferenceSession:
        return self._backend.open_session(self._float_graph)

    def _get_scoring_inputs(
        self, batch: SearchBatch, rows: slice
    ) -> tuple[ItemEmbeddings, Floats, Int32s, Int32s, Floats, Floats]:
        """Return the leading arguments of the scoring kernels for the queries at `rows`."""
        session_items = batch.session_items[rows]
        boosted_items, boosts = self._transitions.gather_boosts(session_items)
        return self.item_embeddings, batch.embeddings[rows], session_items, boosted_items, boosts, self._boost_totals

    def _search_index(
        self, batch: SearchBatch, plan: SearchPlan, count: int, item_filter: ItemFilter | None
    ) -> tuple[ScoredItems, Mask | None]:
        """Search the neighbours of the session's items. The mask marks the rows that need brute force instead."""
        eligible, fraction = (item_filter.mask, item_filter.eligible_fraction) if item_filter else (self._all_items, 1)
        # A filtered list reaches further from the session's items, so it takes more neighbours of each.
        counts = np.divide(plan.neighbour_counts, fraction).astype(int)
        candidates, fractions = kernels.gather_neighbours(self._neighbours, batch.session_items, counts, eligible)
        ranked = self._rank_candidates(batch, candidates, eligible, max(count, plan.count))
        for neighbour_count in plan.hops:
            best = ranked.item_indices.astype(np.int32)
            counts = np.full(plan.count, neighbour_count)
            candidates, _ = kernels.gather_neighbours(self._neighbours, best, counts, eligible)
            ranked = self._rank_candidates(batch, np.hstack([best, candidates]), eligible, best.shape[1])
        if plan.adds_frequent_items:
            self._frequent_items.merge_items(batch, ranked, eligible)
        if plan.exact:
            return ranked, self._refine_with_upper_bounds(batch, ranked, eligible, count)
        if not item_filter and plan.min_score is None:
            return ranked, None
        min_score = -kernels.FLOAT32_MAX if plan.min_score is None else plan.min_score
        is_uncertain = ranked.scores[:, plan.count - 1] < min_score
        if item_filter:
            is_uncertain |= fractions < MIN_NEIGHBOUR_FRACTION * fraction
        return ranked, is_uncertain

    def _refine_with_upper_bounds(self, batch: SearchBatch, ranked: ScoredItems, eligible: Mask, count: int) -> Mask:
        """Make `ranked` exact in place, and return a mask of the rows that had too many candidates for that."""
        item_indices, scores = ranked
        is_uncertain = np.ones(len(batch), np.bool_)
        for rows, candidates in self._upper_bounds.find_candidates(batch.embeddings, scores[:, count - 1]):
            candidates = np.hstack([item_indices[rows].astype(np.int32), candidates])
            refined = self._rank_candidates(batch.select_rows(rows), candidates, eligible, item_indices.shape[1])
            item_indices[rows], scores[rows] = refined
            is_uncertain[rows] = False
        return is_uncertain

    def _search_brute_force(self, batch: SearchBatch, count: int, item_filter: ItemFilter | None) -> ScoredItems:
        search, width = self._brute_force, self.item_embeddings.shape[1]
        if item_filter and item_filter.eligible_fraction < MAX_SUBSET_FRACTION:
            if item_filter not in self._subset_searches:
                self._subset_searches[item_filter] = FloatSearch(
                    self._float_session, self._backend, self.item_embeddings, item_filter.item_indices
                )
            search = self._subset_searches[item_filter]
        # Brute force ignores repeat biases, so it skips the session's items, which are always scored exactly.
        has_repeat_biases = batch.embeddings.shape[1] > width
        skipped = np.hstack([batch.excluded_items, batch.session_items]) if has_repeat_biases else batch.excluded_items
        eligible = item_filter.mask if item_filter else self._all_items
        candidates = search.find_candidates(np.ascontiguousarray(batch.embeddings[:, :width]), skipped, eligible, count)
        return self._rank_candidates(batch, candidates, eligible, count)

    def _rank_candidates(self, batch: SearchBatch, candidates: Int32s, eligible: Mask, count: int) -> ScoredItems:
        item_indices, scores = np.empty((len(batch), count), np.int64), np.empty((len(batch), count), np.float32)
        for rows in split_into_chunks(len(batch), max(1, SCORING_BATCH_SIZE // max(1, candidates.shape[1]))):
            inputs = self._get_scoring_inputs(batch, rows)
            keys = kernels.compute_sort_keys(*inputs, batch.excluded_items[rows], candidates[rows], eligible, count)
            keys.sort()
            kernels.decode_top_keys(keys.view(np.int64), item_indices[rows], scores[rows])
        return ScoredItems(item_indices, scores)

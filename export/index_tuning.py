"""Selects each release's approximate search settings by measurement, because accuracy depends on the data."""

from itertools import takewhile
from typing import NamedTuple, get_args

import faiss
import numpy as np
from msgspec.structs import replace

from nextpick.config.feeds import Exclude
from nextpick.export import retrieval_graphs
from nextpick.models.base import BIAS_COLUMN
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import DEFAULT_COUNT, SearchPlan
from nextpick.serving.retrieval.base import ScoredItems, SearchBatch
from nextpick.serving.retrieval.embedding_retriever import FLOAT_SEARCH, EmbeddingRetriever, SearchPlans
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.serving.retrieval.kernels import FLOAT32_MAX
from nextpick.serving.runtime import CPU
from nextpick.utils.arrays import Floats, Int32s, Ints, split_into_chunks

# These allow half of the documented error (98% overlap, 0.002 recall), because future sessions differ from the sample.
MIN_OVERLAP = 0.99
MAX_RECALL_LOSS = 0.001
MIN_CASE_COUNT = 500  # Fewer cases cannot validate an index.
SMALL_CATALOGUE_SIZE = 2000  # Up to this size, fp32 brute force is as fast.

NEIGHBOUR_COUNT = 128
LARGE_CATALOGUE_SIZE = 300_000  # Above this size, half as many neighbours are stored, to save memory.
SAMPLES_PER_CLUSTER = 64
# Lists up to each length have their own plan, which is measured on this many cases.
CASE_COUNTS_BY_LENGTH = {DEFAULT_COUNT: 10_000, 50: 2000, 100: 2000}
MAX_NEIGHBOUR_COUNTS = 128, 128, 64, 64, *[32] * 16
NEIGHBOUR_PLANS = (
    SearchPlan("neighbours", (48, 24, 12, 8)),
    SearchPlan("neighbours", (64, 32, 16, 8, 4, 4)),
    SearchPlan("neighbours", (96, 48, 32, 16, 16, 8, 8, 8)),
    SearchPlan("neighbours", (128, 64, 48, 32, 32, 16, 16, 16, *[8] * 12)),
    SearchPlan("neighbours", (64, 32, 16, 8, 4, 4), hops=(16,)),
    SearchPlan("neighbours", (96, 48, 32, 16, 16, 8, 8, 8), hops=(20,)),
    SearchPlan("neighbours", MAX_NEIGHBOUR_COUNTS, hops=(32,)),
    SearchPlan("neighbours", MAX_NEIGHBOUR_COUNTS, hops=(64,)),
    SearchPlan("neighbours", MAX_NEIGHBOUR_COUNTS, hops=(64, 64)),
)
INDEX_PLANS = (*NEIGHBOUR_PLANS, *(replace(plan, adds_frequent_items=True) for plan in NEIGHBOUR_PLANS))
FREQUENT_ITEM_COUNT, FREQUENT_ITEMS_COST = 512, 60  # the cost is in candidates
INT8_PLAN = SearchPlan("int8")
# An index is inaccurate for a query that is far from every item, so this fraction of the lists, those whose last
# score is lowest, can fall back to brute force.
FALLBACK_FRACTIONS = 0, 0.02, 0.05, 0.1, 0.2, 0.35
ITEMS_PER_CANDIDATE = 15  # Int8 brute force scores this many items in the time of one candidate.
TABLE_READ_COST = 0.03  # for each query, as a fraction of a brute-force search, however few queries fall back


class _TuningCases(NamedTuple):
    queries: SearchBatch
    exact_lists: Ints  # [cases, list length]
    target_items: Ints

    def retrieve_lists(self, retriever: EmbeddingRetriever, *index_plans: SearchPlan) -> ScoredItems:
        retriever.plans = SearchPlans(index_plans, INT8_PLAN)
        return retriever.retrieve_candidates(self.queries, self.exact_lists.shape[1])

    def validate_plan(self, plan: SearchPlan, lists: Ints, extra_overlap_loss: float = 0) -> SearchPlan | None:
        """Return `plan` with the measured accuracy of its `lists`, or None if that is insufficient."""
        overlap = compute_overlap(lists, self.exact_lists) - extra_overlap_loss
        recall_change = self._compute_recall(lists) - self._compute_recall(self.exact_lists)
        is_accurate = overlap >= MIN_OVERLAP and recall_change >= -MAX_RECALL_LOSS
        return replace(plan, overlap=round(overlap, 5), recall_change=round(recall_change, 5)) if is_accurate else None

    def _compute_recall(self, lists: Ints) -> float:
        return float((lists == self.target_items[:, None]).any(axis=1).mean())


def tune_search_plans(
    files: ArtifactBundle, queries: Floats, session_items: Int32s | None = None, target_items: Ints | None = None
) -> dict[str, list[SearchPlan]]:
    """Return, by `exclude` setting, the plans that match fp32 search on `queries`, and add their files to `files`.

    The neighbour index is considered only if the queries have `session_items`, from which its search starts.
    """
    item_embeddings = files.read_array(artifacts.ITEM_EMBEDDINGS)
    if len(item_embeddings) <= SMALL_CATALOGUE_SIZE:
        return {}
    has_index = session_items is not None and len(queries) >= MIN_CASE_COUNT
    batch = SearchBatch.from_embeddings(queries, session_items)
    target_items = np.full(len(queries), -1) if target_items is None else target_items
    # The exact lists are long enough to remain full after every session item is excluded.
    length = (max(CASE_COUNTS_BY_LENGTH) if has_index else DEFAULT_COUNT) + batch.session_items.shape[1]
    exact_lists = EmbeddingRetriever(files, FLOAT_SEARCH, CPU).retrieve_candidates(batch, length).item_indices
    # The indexes come after the exact search, whose fp32 table is freed by now.
    files[artifacts.INT8_SEARCH_GRAPH] = retrieval_graphs.build_int8_search_graph(item_embeddings)
    if has_index:
        files.write_array(artifacts.NEIGHBOURS, build_neighbour_index(item_embeddings))
        files.write_array(artifacts.FREQUENT_ITEMS, _select_frequent_items(item_embeddings, queries))
    retriever = EmbeddingRetriever(files, SearchPlans(INDEX_PLANS if has_index else (), INT8_PLAN), CPU)
    plans: dict[str, list[SearchPlan]] = {}
    for exclude in get_args(Exclude):
        case_sets = _build_case_sets(batch, exact_lists, target_items, exclude)
        default_cases = case_sets[DEFAULT_COUNT]
        int8_plan = default_cases.validate_plan(INT8_PLAN, default_cases.retrieve_lists(retriever).item_indices)
        fallback_overlap = int8_plan.overlap if int8_plan else 1
        indexes = (_select_index_plan(retriever, cases, fallback_overlap) for cases in case_sets.values() if has_index)
        plans[exclude] = [plan for plan in (*takewhile(bool, indexes), int8_plan) if plan]
    methods = {plan.method for accurate_plans in plans.values() for plan in accurate_plans}
    if "neighbours" in methods:
        files[artifacts.BOUND_GRAPH] = retrieval_graphs.build_bound_graph()
    else:
        files.pop(artifacts.NEIGHBOURS, None)
        files.pop(artifacts.FREQUENT_ITEMS, None)
    if "int8" not in methods:
        del files[artifacts.INT8_SEARCH_GRAPH]
    return plans


def _build_case_sets(batch: SearchBatch, exact_lists: Ints, targets: Ints, exclude: Exclude) -> dict[int, _TuningCases]:
    """Return the cases for each list length, with the items that `exclude` selects removed from `exact_lists`."""
    excluded_items = batch.session_items[:, : {"none": 0, "current": 1, "seen": None}[exclude]]
    is_excluded = (exact_lists[:, :, None] == excluded_items[:, None, :]).any(axis=2)
    exact_lists = np.take_along_axis(exact_lists, is_excluded.argsort(axis=1, kind="stable"), 1)
    batch = SearchBatch(batch.embeddings, batch.session_items, excluded_items)
    return {
        length: _TuningCases(batch.select_rows(slice(count)), exact_lists[:count, :length], targets[:count])
        for length, count in CASE_COUNTS_BY_LENGTH.items()
    }


def _select_index_plan(
    retriever: EmbeddingRetriever, cases: _TuningCases, fallback_overlap: float
) -> SearchPlan | None:
    """Return the fastest plan that is accurate enough and faster than brute force. Costs are in candidates."""
    brute_force_cost = len(retriever.item_embeddings) / ITEMS_PER_CANDIDATE
    best_plan, best_cost = None, brute_force_cost
    for plan in sorted((replace(plan, count=cases.exact_lists.shape[1]) for plan in INDEX_PLANS), key=_estimate_cost):
        if (index_cost := _estimate_cost(plan)) >= best_cost:
            break
        index_lists, scores = cases.retrieve_lists(retriever, plan)
        for fraction in FALLBACK_FRACTIONS:
            min_score = float(np.quantile(scores[:, -1].clip(-FLOAT32_MAX), fraction)) if fraction else None
            # With tied scores, the fraction that falls back can differ from `fraction`.
            falls_back = scores[:, -1:] < (-np.inf if min_score is None else min_score)
            cost = index_cost + (brute_force_cost * (falls_back.mean() + TABLE_READ_COST) if fraction else 0)
            lists, loss = np.where(falls_back, cases.exact_lists, index_lists), fraction * (1 - fallback_overlap)
            if cost < best_cost and (
                valid_plan := cases.validate_plan(replace(plan, min_score=min_score), lists, loss)
            ):
                best_plan, best_cost = valid_plan, cost
    return best_plan


def _estimate_cost(plan: SearchPlan) -> int:
    candidate_count = sum(plan.neighbour_counts[:3]) + sum(plan.hops) * plan.count
    return candidate_count + FREQUENT_ITEMS_COST * plan.adds_frequent_items


def _select_frequent_items(item_embeddings: ItemEmbeddings, queries: Floats) -> Int32s:
    """Return the FREQUENT_ITEM_COUNT items with the highest mean score for `queries`, highest first."""
    items, mean_query = item_embeddings[1:], queries[:, : item_embeddings.shape[1]].mean(axis=0)
    chunks = split_into_chunks(len(items), retrieval_graphs.ITEM_BATCH_SIZE)
    mean_scores = np.concatenate([to_float32(items[rows]) @ mean_query for rows in chunks])
    return (1 + (-mean_scores).argsort()[:FREQUENT_ITEM_COUNT]).astype(np.int32)


def build_neighbour_index(item_embeddings: ItemEmbeddings) -> Int32s:
    """Return [items, any]: the best items for each item as a query. It is approximate, to avoid a quadratic cost."""
    neighbour_count = NEIGHBOUR_COUNT // (2 if len(item_embeddings) > LARGE_CATALOGUE_SIZE else 1)
    items = item_embeddings[1:]
    cluster_count, chunks = int(2 * len(items) ** 0.5), split_into_chunks(len(items), retrieval_graphs.ITEM_BATCH_SIZE)
    index = faiss.index_factory(items.shape[1], f"IVF{cluster_count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.niter, index.cp.min_points_per_centroid = 6, 1
    index.train(to_float32(items[:: max(1, len(items) // (SAMPLES_PER_CLUSTER * cluster_count))]))
    for rows in chunks:
        index.add(to_float32(items[rows]))
    index.nprobe = 20
    neighbours = np.zeros((len(item_embeddings), neighbour_count), np.int32)
    for rows in chunks:
        queries = to_float32(items[rows]).copy()
        queries[:, BIAS_COLUMN] = 1
        _, labels = index.search(queries, neighbour_count)
        neighbours[1:][rows] = labels + 1  # faiss pads with -1
    return neighbours


def compute_overlap(lists: Ints, exact_lists: Ints) -> float:
    """Return the fraction of the items of `exact_lists` that are in the same row of `lists`."""
    row_offsets = np.arange(len(exact_lists), dtype=np.int64)[:, None] << 32
    actual, expected = ((np.sort(each) + row_offsets).ravel() for each in (lists, exact_lists))
    return float((actual.take(actual.searchsorted(expected), mode="clip") == expected).mean())

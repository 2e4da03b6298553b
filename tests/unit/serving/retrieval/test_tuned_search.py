"""Retrieval with tuned search plans, compared with exact search."""

import numpy as np
import pytest

from nextpick.export.index_tuning import compute_overlap
from nextpick.releases.manifest import ComponentSpec, SearchPlan
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from nextpick.serving.retrieval.embedding_retriever import (
    FLOAT_SEARCH,
    EmbeddingRetriever,
    SearchPlans,
    select_search_plans,
)
from nextpick.serving.runtime import CPU, CUDA
from tests.support.clustered_items import CLUSTER_COUNT, CLUSTER_SIZE, ITEM_COUNT, build_tuned_component

IS_ITEM = np.arange(ITEM_COUNT) > 0


@pytest.fixture
def component():
    return build_tuned_component(True)


def exclude_current_items(embeddings, session_items):
    return SearchBatch(embeddings, session_items, session_items[:, :1])


@pytest.mark.parametrize("count", [5, 21, 50])
def test_index_serves_every_measured_list_length(monkeypatch, component, count):
    retriever = component.load_retriever()
    monkeypatch.delattr(retriever, "_brute_force")
    lists, _ = retriever.retrieve_candidates(component.queries, count)
    assert compute_overlap(lists, component.compute_exact_lists(count)) >= 0.99


def test_list_longer_than_any_measured_uses_brute_force(component):
    queries = exclude_current_items(component.queries.embeddings, component.queries.session_items)
    lists, _ = component.load_retriever("current").retrieve_candidates(queries, 300)
    exact_lists, _ = EmbeddingRetriever(component.files, FLOAT_SEARCH, CPU).retrieve_candidates(queries, 300)
    assert compute_overlap(lists, exact_lists) > 0.999
    assert lists.all()
    assert not (lists == queries.excluded_items).any()


@pytest.mark.parametrize(
    ("row_count", "count", "eligible_fraction"), [(600, 20, 1), (65, 1, 1), (3, 20, 1), (130, 50, 0.7)]
)
@pytest.mark.parametrize("query_type", ["near", "near another item", "far"])
def test_exact_search_does_not_depend_on_index_quality(component, query_type, row_count, count, eligible_fraction):
    near, far = component.queries.embeddings, build_tuned_component(False).queries.embeddings
    embeddings = {"near": near, "near another item": near[::-1], "far": far}[query_type][:row_count]
    queries = exclude_current_items(embeddings, component.queries.session_items[:row_count])
    mask = (np.random.default_rng(1).random(ITEM_COUNT) < eligible_fraction) & IS_ITEM
    item_filter = ItemFilter(mask) if eligible_fraction < 1 else None
    _, scores = component.load_retriever("current", exact=True).retrieve_candidates(queries, count, item_filter)
    exact_scores = np.where(mask, embeddings @ component.item_embeddings.T, -np.inf)
    np.put_along_axis(exact_scores, queries.excluded_items, -np.inf, 1)
    np.testing.assert_allclose(scores, -np.sort(-exact_scores)[:, :count], atol=1e-5)


@pytest.mark.parametrize(("exact", "min_overlap", "max_overlap"), [(False, 0, 0.9), (True, 1, 1)])
def test_upper_bounds_correct_an_inaccurate_index(monkeypatch, component, exact, min_overlap, max_overlap):
    plans = SearchPlans([SearchPlan("neighbours", (20,), exact=exact)], SearchPlan("int8"))
    retriever, exact_lists = EmbeddingRetriever(component.files, plans, CPU), component.compute_exact_lists()
    monkeypatch.delattr(retriever, "_brute_force")
    # The search starts from the twentieth best item, whose neighbours miss some of the best.
    session_items = np.hstack([exact_lists[:, -1:].astype(np.int32), component.queries.session_items[:, 1:]])
    lists, _ = retriever.retrieve_candidates(
        SearchBatch.from_embeddings(component.queries.embeddings, session_items), 20
    )
    assert min_overlap <= compute_overlap(lists, exact_lists) <= max_overlap


@pytest.mark.parametrize("is_near_last_item", [True, False])
@pytest.mark.parametrize("eligible_fraction", [0.01, 0.3, 0.6, 0.95])
@pytest.mark.parametrize("filters_clusters", [True, False])
def test_filtered_lists_are_full_and_match_exact_search(is_near_last_item, eligible_fraction, filters_clusters):
    component, rng = build_tuned_component(is_near_last_item), np.random.default_rng(1)
    draws = rng.random(CLUSTER_COUNT).repeat(CLUSTER_SIZE) if filters_clusters else rng.random(ITEM_COUNT)
    mask = (draws <= np.quantile(draws, eligible_fraction)) & IS_ITEM
    lists, _ = component.load_retriever().retrieve_candidates(component.queries, 20, ItemFilter(mask))
    assert mask[lists].all()
    assert compute_overlap(lists, component.compute_exact_lists(mask=mask)) >= 0.99


@pytest.mark.parametrize(("exclude", "expected_method"), [("none", "half"), ("seen", "float")])
def test_gpu_uses_half_precision_only_if_int8_was_accurate(exclude, expected_method):
    plans = {"none": [SearchPlan("neighbours", (8,)), SearchPlan("int8")], "seen": []}
    spec = ComponentSpec(models=["gru"], search_plans=plans)
    assert select_search_plans(spec, exclude, False, CUDA) == SearchPlans(brute_force=SearchPlan(expected_method))

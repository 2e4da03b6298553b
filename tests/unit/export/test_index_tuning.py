"""Tuning selects the search plans that reproduce exact search."""

import numpy as np
import pytest

from nextpick.export.index_tuning import compute_overlap, tune_search_plans
from nextpick.models.base import BIAS_COLUMN
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from tests.support.clustered_items import ITEM_COUNT, TunedComponent, build_tuned_component


def test_overlap_compares_each_row_with_the_same_row():
    assert compute_overlap(np.array([[3, 1, 0], [7, 2, 8]]), np.array([[1, 2], [9, 3]])) == 0.25


@pytest.mark.parametrize(("is_near_last_item", "expected_method"), [(True, "neighbours"), (False, "int8")])
def test_index_is_selected_only_if_it_finds_the_exact_lists(is_near_last_item, expected_method):
    component = build_tuned_component(is_near_last_item)
    retriever = component.load_retriever()
    lists, scores = retriever.retrieve_candidates(component.queries, 20)
    assert [*retriever.plans.indexes, retriever.plans.brute_force][0].method == expected_method
    assert compute_overlap(lists, component.compute_exact_lists()) >= 0.98
    np.testing.assert_allclose(scores, np.take_along_axis(component.compute_exact_scores(), lists, 1), atol=1e-5)
    assert (np.diff(scores) <= 1e-6).all()


def test_queries_far_from_every_item_fall_back_to_brute_force():
    near, far_rows = build_tuned_component(True), slice(None, None, 25)
    files, embeddings = ArtifactBundle(near.files), near.queries.embeddings.copy()
    embeddings[far_rows] = build_tuned_component(False).queries.embeddings[far_rows]
    spec = ComponentSpec(models=["gru"], search_plans=tune_search_plans(files, embeddings, near.queries.session_items))
    queries = SearchBatch.from_embeddings(embeddings, near.queries.session_items)
    component = TunedComponent(spec, files, near.item_embeddings, queries)
    retriever = component.load_retriever()
    lists, _ = retriever.retrieve_candidates(queries, 20)
    assert retriever.plans.indexes[0].min_score
    assert compute_overlap(lists[far_rows], component.compute_exact_lists()[far_rows]) == 1


@pytest.fixture(scope="module")
def news_component():
    """Every query scores the same 300 items highly, although they are far from its last item."""
    near, rng = build_tuned_component(True), np.random.default_rng(1)
    files, item_embeddings = ArtifactBundle(near.files), near.item_embeddings.copy()
    embeddings, session_items = near.queries.embeddings.copy(), near.queries.session_items
    # The neighbour index assumes a weight of 1 for the bias.
    item_embeddings[1 + rng.permutation(ITEM_COUNT - 1)[:300], BIAS_COLUMN], embeddings[:, BIAS_COLUMN] = 0.03, 18
    files.write_array(artifacts.ITEM_EMBEDDINGS, item_embeddings)
    spec = ComponentSpec(models=["gru"], search_plans=tune_search_plans(files, embeddings, session_items))
    return TunedComponent(spec, files, item_embeddings, SearchBatch.from_embeddings(embeddings, session_items))


def test_items_that_every_query_scores_highly_need_no_brute_force(news_component):
    retriever = news_component.load_retriever()
    lists, scores = retriever.retrieve_candidates(news_component.queries, 20)
    assert (retriever.plans.indexes[0].adds_frequent_items, retriever.plans.indexes[0].min_score) == (True, None)
    assert compute_overlap(lists, news_component.compute_exact_lists()) >= 0.99
    np.testing.assert_allclose(scores, np.take_along_axis(news_component.compute_exact_scores(), lists, 1), atol=1e-5)
    assert (np.diff(scores) <= 0).all() and np.diff(np.sort(lists)).all()


def test_frequent_items_obey_exclusions_and_filters(news_component):
    queries, excluded_items = news_component.queries, news_component.compute_exact_lists().astype(np.int32)
    batch, mask = SearchBatch(queries.embeddings, queries.session_items, excluded_items), np.arange(ITEM_COUNT) % 9 > 0
    lists, _ = news_component.load_retriever().retrieve_candidates(batch, 20, ItemFilter(mask))
    assert mask[lists].all() and compute_overlap(lists, excluded_items) == 0

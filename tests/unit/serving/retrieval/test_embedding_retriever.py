"""The compiled kernels, brute-force search and the GPU's graphs, against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nextpick.export.retrieval_graphs import build_bound_graph, build_float_search_graph, build_int8_search_graph
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import SearchPlan
from nextpick.serving.device.retriever import DeviceRetriever
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from nextpick.serving.retrieval.embedding_retriever import EmbeddingRetriever, SearchPlans
from nextpick.serving.retrieval.fixed_point import to_fixed_point, to_float32
from nextpick.serving.retrieval.kernels import FLOAT32_MAX
from nextpick.serving.retrieval.top_k import select_top_k
from nextpick.serving.retrieval.upper_bounds import UpperBoundIndex
from nextpick.serving.runtime import CPU
from nextpick.storage.object_store import CorruptDataError
from tests.support.devices import DEVICE_ON_CPU

WIDTH, BIAS_COUNT = 24, 3
GRAPHS = {artifacts.FLOAT_SEARCH_GRAPH: build_float_search_graph()}


@pytest.mark.parametrize("method", ["float", "int8", "device float", "device half"])
@pytest.mark.parametrize("is_fixed_point", [False, True])
@given(st.integers(0, 999), st.sampled_from([2, 16, 17, 300, 1500]), st.integers(1, 40), st.sampled_from([0.1, 0.7, 1]))
def test_brute_force_returns_best_eligible_items_with_repeat_biases(
    method, is_fixed_point, seed, item_count, count, eligible_fraction
):
    random = np.random.default_rng(seed)
    embeddings = random.normal(size=(item_count, WIDTH)).astype(np.float32)
    queries = random.normal(size=(5, WIDTH + BIAS_COUNT)).astype(np.float32)
    queries[:, WIDTH:] *= 10
    session_items = np.pad(random.integers(1, item_count, (5, 6), np.int32), ((0, 0), (0, 2)))
    excluded_items = random.integers(item_count, size=(5, 3), dtype=np.int32)
    mask = (random.random(item_count) < eligible_fraction) & (np.arange(item_count) > 0)
    table = to_fixed_point(embeddings / 4) if is_fixed_point else embeddings
    files = ArtifactBundle(GRAPHS | {artifacts.INT8_SEARCH_GRAPH: build_int8_search_graph(table)})
    files.write_array(artifacts.ITEM_EMBEDDINGS, table)

    all_scores = queries[:, :WIDTH] @ to_float32(table).T
    for recency in range(6):
        all_scores[range(5), session_items[:, recency]] += queries[:, WIDTH + min(recency, BIAS_COUNT - 1)]
    all_scores[:, ~mask] = -np.inf
    np.put_along_axis(all_scores, excluded_items, -np.inf, 1)
    expected = -np.sort(-np.pad(all_scores, ((0, 0), (0, count)), constant_values=-np.inf))[:, :count]

    item_filter, batch = ItemFilter(mask.copy()), SearchBatch(queries, session_items, excluded_items)
    if method.startswith("device"):
        retriever = DeviceRetriever(files, method == "device half", DEVICE_ON_CPU)
    else:
        retriever = EmbeddingRetriever(files, SearchPlans(brute_force=SearchPlan(method)), CPU)
    item_indices, scores = retriever.retrieve_candidates(batch, count, item_filter)
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    np.testing.assert_allclose(np.take_along_axis(all_scores, item_indices, 1), expected, atol=1e-4)
    assert (item_filter.mask == mask).all()


def test_fixed_point_keeps_four_decimals_and_saturates():
    values = np.array([[0, 0.12345, -1, 7, -7]], np.float32)
    np.testing.assert_allclose(to_float32(to_fixed_point(values)), [[0, 0.12345, -1, 2, -2]], atol=7e-5)


@given(st.integers(0, 999), st.integers(1, 3000), st.integers(1, 200), st.sampled_from([1, 3, 10**6]))
def test_top_k_is_correct_with_ties(seed, item_count, count, distinct_score_count):
    random = np.random.default_rng(seed)
    scores = random.integers(distinct_score_count, size=(2, item_count)).astype(np.float32)
    eligible = (random.random(item_count) < 0.8) & (np.arange(item_count) > 0)
    top_items = select_top_k(scores, np.zeros((2, 0), np.int32), eligible, count, -FLOAT32_MAX)
    for row, padded_items in zip(scores, top_items, strict=True):
        assert eligible[items := padded_items[padded_items > 0]].all() and len(set(items)) == len(items)
        assert sorted(row[items]) == sorted(row[eligible])[-count:]


@pytest.mark.parametrize("count", [5, 900])
def test_top_k_skips_excluded_items(count):
    scores, excluded_items = np.arange(1000, dtype=np.int32)[None], np.array([[999, 997, 0]], np.int32)
    [top_items] = select_top_k(scores, excluded_items, np.arange(1000) > 0, count, np.iinfo(np.int32).min)
    assert sorted(top_items) == [*range(998 - count, 997), 998]


def test_neighbour_index_outside_table_is_rejected():
    files = ArtifactBundle(GRAPHS)
    files.write_array(artifacts.ITEM_EMBEDDINGS, np.ones((3, WIDTH), np.float32))
    files.write_array(artifacts.NEIGHBOURS, np.full((3, 2), 3, np.int32))
    with pytest.raises(CorruptDataError, match="neighbours"):
        EmbeddingRetriever(files, SearchPlans([SearchPlan("neighbours", (2,))]), CPU)


def generate_unit_vectors(random, row_count, decay, biases):
    values = random.normal(size=(row_count, 127)) * decay ** np.arange(127)
    return np.column_stack([values / np.linalg.norm(values, axis=1, keepdims=True), biases]).astype(np.float32)


@settings(max_examples=25)
@given(st.integers(0, 99), st.integers(1, 1000), st.integers(1, 600), st.sampled_from([1, 0.97, 0.7]))
def test_upper_bounds_keep_every_item_that_reaches_min_score(seed, item_count, query_count, decay):
    random = np.random.default_rng(seed)
    table = to_fixed_point(generate_unit_vectors(random, item_count, decay, random.normal(0, 0.05, item_count)))
    queries = generate_unit_vectors(random, query_count, decay, np.ones(query_count))
    scores = queries @ to_float32(table).T
    min_scores = scores[np.arange(query_count), random.integers(0, item_count, query_count)]
    is_candidate = np.zeros(scores.shape, bool)
    is_candidate[:, 0] = True  # padding
    for rows, candidates in UpperBoundIndex(build_bound_graph(), table).find_candidates(queries, min_scores):
        is_candidate[rows[:, None], candidates] = True
    assert is_candidate[scores >= min_scores[:, None]].all()

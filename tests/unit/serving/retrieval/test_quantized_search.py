"""Search through 2-bit codes, compared with exact search."""

from functools import cache

import numpy as np
import pytest

from nextpick.export.index_tuning import compute_overlap
from nextpick.export.retrieval_graphs import build_float_search_graph, build_int8_search_graph
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec, SearchPlan
from nextpick.serving.retrieval import embedding_retriever
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from nextpick.serving.retrieval.brute_force import Int8Search
from nextpick.serving.retrieval.embedding_retriever import EmbeddingRetriever, select_search_plans
from nextpick.serving.retrieval.fixed_point import to_fixed_point, to_float32
from nextpick.serving.retrieval.quantized_search import BLOCK_SIZE, QuantizedSearch
from nextpick.serving.runtime import CPU

ITEM_COUNT, QUERY_COUNT, WIDTH = BLOCK_SIZE + 30_001, 12, 128


def normalize_rows(values):
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)


@cache
def build_files(has_near_duplicates=False):
    """Return random embeddings, which no index can cluster. A fifth of them may differ by less than a code's step."""
    rng = np.random.default_rng(0)
    directions = rng.standard_normal((ITEM_COUNT, WIDTH - 1), np.float32)
    if has_near_duplicates:
        directions[1::5] = directions[1] + 0.002 * directions[1::5]
    biases = rng.standard_normal((ITEM_COUNT, 1), np.float32) * (0 if has_near_duplicates else 0.05)
    table = to_fixed_point(np.hstack([normalize_rows(directions), biases]))
    files = ArtifactBundle({artifacts.FLOAT_SEARCH_GRAPH: build_float_search_graph()})
    files.write_array(artifacts.ITEM_EMBEDDINGS, table)
    files[artifacts.INT8_SEARCH_GRAPH] = build_int8_search_graph(table)
    return files


def generate_queries(bias_weight=1):
    directions = normalize_rows(np.random.default_rng(1).normal(size=(QUERY_COUNT, WIDTH - 1)))
    return np.hstack([directions, np.full((QUERY_COUNT, 1), bias_weight, np.float32)])


def compute_exact_lists(retriever, queries, count, mask=True):
    scores = np.where(mask & (np.arange(ITEM_COUNT) > 0), queries @ to_float32(retriever.item_embeddings).T, -np.inf)
    return (-scores).argpartition(count)[:, :count]


@pytest.fixture
def load_retriever(monkeypatch):
    monkeypatch.setattr(embedding_retriever, "MIN_QUANTIZED_ITEM_COUNT", ITEM_COUNT)
    spec = ComponentSpec(models=["gru"], search_plans={"none": [SearchPlan("int8")]})
    return lambda files, exact=False: EmbeddingRetriever(files, select_search_plans(spec, "none", exact, CPU), CPU)


@pytest.mark.parametrize(("count", "bias_weight"), [(1, 1), (200, 1), (200, 0), (200, -1)])
def test_codes_alone_find_the_exact_lists(monkeypatch, load_retriever, count, bias_weight):
    retriever, queries = load_retriever(build_files()), generate_queries(bias_weight)
    monkeypatch.delattr(Int8Search, "find_candidates")
    lists, _ = retriever.retrieve_candidates(SearchBatch.from_embeddings(queries), count)
    assert compute_overlap(lists, compute_exact_lists(retriever, queries, count)) >= 0.99


def test_filtered_lists_match_exact_search(load_retriever):
    retriever, queries = load_retriever(build_files()), generate_queries()
    mask = (np.random.default_rng(2).random(ITEM_COUNT) < 0.2) & (np.arange(ITEM_COUNT) > 0)
    lists, _ = retriever.retrieve_candidates(SearchBatch.from_embeddings(queries), 200, ItemFilter(mask))
    assert mask[lists].all()
    assert compute_overlap(lists, compute_exact_lists(retriever, queries, 200, mask)) >= 0.99


def test_excluded_items_do_not_shorten_the_list(load_retriever):
    retriever, queries = load_retriever(build_files()), generate_queries()
    excluded_items = compute_exact_lists(retriever, queries, 300).astype(np.int32)
    lists, _ = retriever.retrieve_candidates(SearchBatch(queries, excluded_items[:, :0], excluded_items), 100)
    assert compute_overlap(lists, excluded_items) == 0
    assert compute_overlap(np.hstack([excluded_items, lists]), compute_exact_lists(retriever, queries, 400)) >= 0.99


class RecordingSearch:
    """A fallback that keeps its queries, and returns the items from 1."""

    def find_candidates(self, embeddings, skipped_items, eligible, count):
        self.embeddings = embeddings
        return np.tile(np.arange(1, count + 9, dtype=np.int32), (len(embeddings), 1))


@pytest.mark.parametrize("query_type", ["among near duplicates", "zero", "not finite"])
def test_only_the_uncertain_query_falls_back(query_type):
    table, queries = build_files(True).read_array(artifacts.ITEM_EMBEDDINGS), generate_queries()[:2]
    duplicate = to_float32(table[1])
    queries[0] -= duplicate * (queries[0] @ duplicate)
    queries[1] = {"among near duplicates": duplicate, "zero": 0, "not finite": np.nan}[query_type]
    search = QuantizedSearch(table, fallback := RecordingSearch())
    candidates = search.find_candidates(queries, np.zeros((2, 0), np.int32), np.arange(ITEM_COUNT) > 0, 50)
    np.testing.assert_array_equal(fallback.embeddings, queries[1:])
    assert candidates[1].tolist() == list(range(1, 59))


def test_exact_search_uses_no_codes(monkeypatch, load_retriever):
    monkeypatch.delattr(QuantizedSearch, "find_candidates")
    retriever, queries = load_retriever(build_files(), exact=True), generate_queries()
    lists, _ = retriever.retrieve_candidates(SearchBatch.from_embeddings(queries), 20)
    assert compute_overlap(lists, compute_exact_lists(retriever, queries, 20)) == 1

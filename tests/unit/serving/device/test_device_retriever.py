"""`DeviceRetriever` against `EmbeddingRetriever`, on a catalogue in which every level of the top-k discards blocks."""

from dataclasses import replace

import numpy as np
import pytest

from nextpick.export.retrieval_graphs import build_float_search_graph
from nextpick.features.transitions import BOOST_COLUMN_COUNT, MAX_SUCCESSOR_COUNT
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.device.retriever import DeviceRetriever
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from nextpick.serving.retrieval.embedding_retriever import FLOAT_SEARCH, EmbeddingRetriever
from nextpick.serving.retrieval.fixed_point import to_fixed_point
from nextpick.serving.runtime import CPU, DeviceRows
from tests.support.devices import DEVICE_ON_CPU

ITEM_COUNT, WIDTH, QUERY_COUNT, LIST_LENGTH = 70_001, 16, 40, 20


@pytest.fixture(scope="module")
def files():
    rng, files = np.random.default_rng(0), ArtifactBundle({artifacts.FLOAT_SEARCH_GRAPH: build_float_search_graph()})
    embeddings = 0.25 * rng.standard_normal((ITEM_COUNT, WIDTH), np.float32)
    files.write_array(artifacts.ITEM_EMBEDDINGS, to_fixed_point(embeddings))
    files.write_array(
        artifacts.SUCCESSORS, rng.integers(ITEM_COUNT, size=(ITEM_COUNT, MAX_SUCCESSOR_COUNT), dtype="i4")
    )
    boosts = rng.random((ITEM_COUNT, MAX_SUCCESSOR_COUNT, BOOST_COLUMN_COUNT), np.float32)
    files.write_array(artifacts.SUCCESSOR_BOOSTS, to_fixed_point(boosts))
    return files


@pytest.fixture(scope="module")
def reference(files):
    return EmbeddingRetriever(files, FLOAT_SEARCH, CPU)


@pytest.fixture(scope="module", params=[False, True], ids=["fp32", "fp16"])
def retriever(files, request):
    return DeviceRetriever(files, request.param, replace(DEVICE_ON_CPU, score_buffer_bytes=4 << 20))  # several chunks


@pytest.fixture
def batch(reference):
    """Each query has its own best items in its session, with repeat biases of either sign, or excludes them."""
    queries = 0.25 * np.random.default_rng(1).standard_normal((QUERY_COUNT, WIDTH + 3), np.float32)
    best_items = reference.retrieve_candidates(SearchBatch.from_embeddings(queries), 60).item_indices.astype(np.int32)
    return SearchBatch(queries, best_items[:, [0, 2, 0, 4, 6]], best_items[:, 6:50])


def assert_same_lists(actual, expected):
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    np.testing.assert_array_equal(np.sort(actual.item_indices), np.sort(expected.item_indices))


@pytest.mark.parametrize("count", [1, LIST_LENGTH, 300])
def test_lists_equal_those_of_fp32_search(retriever, reference, batch, count):
    assert_same_lists(retriever.retrieve_candidates(batch, count), reference.retrieve_candidates(batch, count))


def test_each_filter_replaces_the_previous_one(retriever, reference, batch):
    indices = np.arange(ITEM_COUNT)
    odd_items, few_items = ItemFilter(indices % 2 == 1), ItemFilter(indices % 10_000 == 2)
    for item_filter in odd_items, few_items, None, odd_items:
        assert_same_lists(
            *(each.retrieve_candidates(batch, LIST_LENGTH, item_filter) for each in (retriever, reference))
        )


def test_search_reads_the_queries_on_the_device(retriever, reference, batch):
    expected, order = reference.retrieve_candidates(batch, LIST_LENGTH), np.arange(QUERY_COUNT)[::-1].copy()
    batch.device_embeddings = DeviceRows(DEVICE_ON_CPU.to_device(batch.embeddings[order]), order)
    batch.embeddings[:, :WIDTH] = np.nan
    assert_same_lists(retriever.retrieve_candidates(batch, LIST_LENGTH), expected)


def test_given_items_get_their_exact_scores(retriever, reference, batch):
    item_indices, scores = reference.retrieve_candidates(batch, LIST_LENGTH)
    np.testing.assert_allclose(retriever.score_candidates(batch, item_indices), scores, atol=1e-5)

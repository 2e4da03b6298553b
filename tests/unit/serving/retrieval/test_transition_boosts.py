"""Retrieval with a transition table, against plain NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.export.retrieval_graphs import build_float_search_graph
from nextpick.features.transitions import BOOST_COLUMN_COUNT, MAX_SUCCESSOR_COUNT, TransitionTable
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from nextpick.serving.retrieval.embedding_retriever import FLOAT_SEARCH, EmbeddingRetriever
from nextpick.serving.retrieval.fixed_point import to_fixed_point, to_float32
from nextpick.serving.runtime import CPU
from nextpick.storage.object_store import CorruptDataError

ITEM_COUNT, WIDTH, QUERY_COUNT, LIST_LENGTH = 900, 8, 5, 10
SHAPE = ITEM_COUNT, MAX_SUCCESSOR_COUNT
SEARCH_GRAPH = build_float_search_graph()


def load_retriever(embeddings, successors, boosts):
    files = ArtifactBundle({artifacts.FLOAT_SEARCH_GRAPH: SEARCH_GRAPH})
    files.write_array(artifacts.ITEM_EMBEDDINGS, embeddings)
    files.write_array(artifacts.SUCCESSORS, successors)
    files.write_array(artifacts.SUCCESSOR_BOOSTS, boosts)
    return EmbeddingRetriever(files, FLOAT_SEARCH, CPU)


@given(st.integers(0, 999), st.integers(0, 8), st.sampled_from([0.1, 0.7, 1]))
def test_lists_and_scores_include_boosts(seed, session_length, eligible_fraction):
    rng = np.random.default_rng(seed)
    embeddings, queries = (0.3 * rng.standard_normal((n, WIDTH), np.float32) for n in (ITEM_COUNT, QUERY_COUNT))
    successors = rng.integers(1, ITEM_COUNT, SHAPE, np.int32) * (rng.random(SHAPE) < 0.8)
    successors[0] = 0
    boosts = to_fixed_point(rng.random((*SHAPE, BOOST_COLUMN_COUNT), np.float32) * (successors[..., None] > 0))
    session_items = np.pad(rng.integers(1, ITEM_COUNT, (QUERY_COUNT, session_length), np.int32), [(0, 0), (0, 2)])
    batch = SearchBatch(queries, session_items, successors[session_items[:, 0], :3])
    mask = (rng.random(ITEM_COUNT) < eligible_fraction) & (np.arange(ITEM_COUNT) > 0)
    expected = queries @ embeddings.T
    TransitionTable(successors, to_float32(boosts)).add_boosts(expected, session_items)

    retriever, all_items = load_retriever(embeddings, successors, boosts), np.indices(expected.shape)[1]
    np.testing.assert_allclose(retriever.score_candidates(batch, all_items), expected, atol=1e-5)
    expected[:, ~mask] = -np.inf
    np.put_along_axis(expected, batch.excluded_items, -np.inf, 1)
    _, scores = retriever.retrieve_candidates(batch, LIST_LENGTH, ItemFilter(mask))
    np.testing.assert_allclose(scores, -np.sort(-expected)[:, :LIST_LENGTH], atol=1e-5)


@pytest.mark.parametrize("successors", [np.full(SHAPE, ITEM_COUNT), np.full(SHAPE, -1), np.zeros((ITEM_COUNT, 2))])
def test_successors_outside_table_are_rejected(successors):
    embeddings, boosts = np.ones((ITEM_COUNT, WIDTH), np.float32), np.zeros((*SHAPE, BOOST_COLUMN_COUNT), np.int16)
    with pytest.raises(CorruptDataError, match="successors"):
        load_retriever(embeddings, successors.astype(np.int32), boosts)

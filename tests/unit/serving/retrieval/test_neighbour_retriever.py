import numpy as np
import pytest

from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch, select_top_items
from nextpick.serving.retrieval.neighbour_retriever import QUERY_TERM, NeighbourRetriever, NeighbourTable
from nextpick.storage.object_store import CorruptDataError

ITEM_COUNT, NEIGHBOUR_COUNT, QUERY_COUNT = 600, 30, 40


def generate_table(rng, value_count=1 << 20):
    """Similarities and popularities take `value_count` values, so a low count gives many ties."""
    neighbours = np.stack([1 + rng.choice(ITEM_COUNT - 1, NEIGHBOUR_COUNT, replace=False) for _ in range(ITEM_COUNT)])
    neighbours *= np.arange(NEIGHBOUR_COUNT) < rng.integers(NEIGHBOUR_COUNT + 1, size=(ITEM_COUNT, 1))
    neighbours[0] = 0
    similarities = rng.integers(1, value_count + 1, neighbours.shape) / value_count * (neighbours > 0)
    popularity = rng.choice([0, 1e-6, 2]) * rng.integers(value_count, size=ITEM_COUNT) / value_count
    popularity[0] = 0
    return NeighbourTable(neighbours.astype(np.int32), similarities.astype(np.float32), popularity.astype(np.float32))


def generate_batch(rng):
    """Queries of up to 40 terms, some of them negative, with some excluded items."""
    queries = np.zeros((QUERY_COUNT, 41), QUERY_TERM)
    is_used = np.arange(41) <= rng.integers(41, size=(QUERY_COUNT, 1))
    queries["item"] = rng.integers(ITEM_COUNT, size=queries.shape) * is_used
    queries["weight"] = rng.choice([1, 1, 1, -0.5], queries.shape) * is_used
    queries["item"][:, 0], queries["weight"][:, 0] = 0, 1
    excluded_items = rng.integers(ITEM_COUNT, size=(QUERY_COUNT, 50), dtype=np.int32)
    return SearchBatch(queries, np.zeros((QUERY_COUNT, 0), np.int32), excluded_items)


def compute_dense_scores(table, queries):
    matrix = np.zeros((ITEM_COUNT, ITEM_COUNT))
    np.put_along_axis(matrix, table.neighbours, table.similarities, 1)
    return (matrix[queries["item"]] * queries["weight"][..., None]).sum(axis=1) + table.popularity


@pytest.mark.parametrize("seed", range(40))
def test_retrieval_equals_scoring_every_item(seed):
    rng = np.random.default_rng(seed)
    table, batch = generate_table(rng, rng.choice([1, 3, 1 << 20])), generate_batch(rng)
    mask = (rng.random(ITEM_COUNT) < rng.choice([0, 0.05, 0.7, 1])) & (np.arange(ITEM_COUNT) > 0)
    count, item_filter = rng.choice([1, 20, 100, 700]), ItemFilter(mask.copy())
    item_indices, scores = NeighbourRetriever(table).retrieve_candidates(batch, count, item_filter)
    all_scores = np.where(mask, compute_dense_scores(table, batch.embeddings), -np.inf)
    np.put_along_axis(all_scores, batch.excluded_items, -np.inf, 1)
    np.testing.assert_allclose(scores[:, :ITEM_COUNT], -np.sort(-all_scores)[:, :count], atol=1e-5)
    np.testing.assert_allclose(scores, np.take_along_axis(all_scores, item_indices, 1), atol=1e-5)
    assert all(len(set(row[row > 0])) == np.count_nonzero(row) for row in item_indices)
    assert (item_filter.mask == mask).all()


@pytest.mark.parametrize("seed", range(6))
def test_short_list_is_a_prefix_of_a_long_one_despite_ties(seed):
    rng = np.random.default_rng(seed)
    retriever, batch = NeighbourRetriever(generate_table(rng, value_count=2)), generate_batch(rng)
    short, long = (retriever.retrieve_candidates(batch, count).item_indices for count in (5, 200))
    assert (short == long[:, :5]).all()


def test_candidate_scores_equal_dense_scores():
    rng = np.random.default_rng(0)
    table, batch, items = generate_table(rng), generate_batch(rng), rng.integers(ITEM_COUNT, size=(QUERY_COUNT, 90))
    expected = np.take_along_axis(compute_dense_scores(table, batch.embeddings), items, 1)
    np.testing.assert_allclose(NeighbourRetriever(table).score_candidates(batch, items), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_norms_equal_those_of_dense_scores(seed):
    rng = np.random.default_rng(seed)
    table, queries = generate_table(rng), generate_batch(rng).embeddings
    expected = np.linalg.norm(compute_dense_scores(table, queries), axis=1)
    np.testing.assert_allclose(NeighbourRetriever(table).compute_norms(queries), expected, rtol=1e-4)


@pytest.mark.parametrize(("neighbour", "item_count"), [(ITEM_COUNT, ITEM_COUNT), (-1, ITEM_COUNT), (1, ITEM_COUNT + 1)])
def test_table_that_does_not_match_the_vocabulary_is_rejected(neighbour, item_count):
    table, files = generate_table(np.random.default_rng(0)), ArtifactBundle()
    table.neighbours[1, 0] = neighbour
    table.write_files(files)
    with pytest.raises(CorruptDataError, match=f"expected {item_count} rows"):
        NeighbourTable.read_files(files, item_count)


@pytest.mark.parametrize("count", [1, 7, 50])
def test_top_item_selection_equals_a_stable_sort(count):
    rng = np.random.default_rng(count)
    items, scores = rng.integers(9, size=(20, 30)), rng.choice(np.float32([-np.inf, -2, -0.0, 0, 1e-30, 3]), (20, 30))
    masked_scores = np.where(items > 0, scores, -np.inf)
    order = (-masked_scores).argsort(kind="stable")[:, :count]
    expected = [np.take_along_axis(each, order, 1) for each in (items, masked_scores)]
    np.testing.assert_array_equal(select_top_items(items, scores, count), expected)

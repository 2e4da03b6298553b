"""A component of clustered item embeddings with tuned search plans, for tests of approximate search."""

from functools import cache
from typing import NamedTuple

import numpy as np

from nextpick.export.index_tuning import tune_search_plans
from nextpick.export.retrieval_graphs import build_float_search_graph
from nextpick.models.base import BIAS_COLUMN
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.retrieval.base import SearchBatch
from nextpick.serving.retrieval.embedding_retriever import EmbeddingRetriever, select_search_plans
from nextpick.serving.runtime import CPU

CLUSTER_COUNT, CLUSTER_SIZE = 100, 60
ITEM_COUNT = CLUSTER_COUNT * CLUSTER_SIZE
QUERY_COUNT, EMBEDDING_DIM = 600, 128


class TunedComponent(NamedTuple):
    spec: ComponentSpec
    files: ArtifactBundle
    item_embeddings: np.ndarray
    queries: SearchBatch  # not used in tuning

    def load_retriever(self, exclude="none", exact=False):
        return EmbeddingRetriever(self.files, select_search_plans(self.spec, exclude, exact, CPU), CPU)

    def compute_exact_scores(self):
        return self.queries.embeddings @ self.item_embeddings.T

    def compute_exact_lists(self, count=20, mask=True):
        return np.argsort(np.where(mask, -self.compute_exact_scores(), np.inf), axis=1)[:, :count]


def _normalize_rows(values):
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)


@cache
def build_tuned_component(is_near_last_item):
    """Tune search on queries that are near their session's last item, or else random."""
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(CLUSTER_COUNT, EMBEDDING_DIM)).repeat(CLUSTER_SIZE, axis=0)
    embeddings = _normalize_rows(centers + rng.normal(size=centers.shape) * 0.7)
    embeddings[0] = embeddings[:, BIAS_COLUMN] = 0
    session_items = np.zeros((2 * QUERY_COUNT, 40), np.int32)
    session_items[:, 0] = rng.integers(1, ITEM_COUNT, 2 * QUERY_COUNT)
    noise = rng.normal(size=(2 * QUERY_COUNT, EMBEDDING_DIM)) * 0.02
    queries = _normalize_rows(embeddings[session_items[:, 0]] * is_near_last_item + noise)
    files = ArtifactBundle({artifacts.FLOAT_SEARCH_GRAPH: build_float_search_graph()})
    files.write_array(artifacts.ITEM_EMBEDDINGS, embeddings)
    tuning, test = slice(QUERY_COUNT), slice(QUERY_COUNT, None)
    plans = tune_search_plans(files, queries[tuning], session_items[tuning], session_items[tuning, 0])
    test_queries = SearchBatch.from_embeddings(queries[test], session_items[test])
    return TunedComponent(ComponentSpec(models=["gru"], search_plans=plans), files, embeddings, test_queries)

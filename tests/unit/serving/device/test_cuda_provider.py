"""Kernels, copies and device memory under the real CUDA provider. Functions named `measure_*` run on mock CUDA."""

import numpy as np
import pytest

from nextpick.config.settings import Settings
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.device.graphs import add_embedding_lookup, build_penalty_graph, build_search_graph
from nextpick.serving.device.retriever import DeviceRetriever
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.retrieval.base import SearchBatch
from nextpick.serving.runtime import select_backend
from nextpick.sessions.session import Interaction
from tests.support.cuda_kernels import (
    MockCudaCounters,
    find_ops_without_cuda_kernel,
    read_mock_cuda_counters,
    run_with_mock_cuda,
)

EVENT_COUNT, LIST_LENGTH = 500, 20
EMBEDDING_BYTES = 4 * 128
FLOAT16, FLOAT32, INT16 = map(np.dtype, ("float16", "float32", "int16"))


@pytest.mark.parametrize("embedding_dtype", [INT16, FLOAT32], ids=str)
@pytest.mark.parametrize("search_dtype", [FLOAT16, FLOAT32], ids=str)
def test_search_has_cuda_kernels(search_dtype, embedding_dtype):
    assert not find_ops_without_cuda_kernel(build_search_graph(search_dtype, embedding_dtype))
    assert not find_ops_without_cuda_kernel(build_penalty_graph(search_dtype))


def test_step_with_embedding_lookup_has_cuda_kernels(ascending_release):
    step_graph = ascending_release.files.get_directory("gru+carnn")[artifacts.STEP_GRAPH]
    assert not find_ops_without_cuda_kernel(add_embedding_lookup(step_graph, INT16))


def serve_events(release):
    """Advance EVENT_COUNT sessions by one event, and rank the items for each."""
    event = Interaction("item-1", "view", 0.0)
    queries = [RecommendationQuery([event], None, (), event, row, 0.0) for row in range(1, EVENT_COUNT + 1)]
    release.ensemble.rank_items(
        release.encode_queries(queries, [{}] * EVENT_COUNT, {}, [()] * EVENT_COUNT), LIST_LENGTH
    )


def measure_bytes_per_event(stored_release):
    release = LoadedRelease(stored_release, Settings(), select_backend("cuda"))
    serve_events(release)
    before = read_mock_cuda_counters()
    serve_events(release)
    return MockCudaCounters._make(np.subtract(read_mock_cuda_counters(), before) / EVENT_COUNT)


def test_neither_item_embeddings_nor_states_nor_queries_are_uploaded(ascending_release):
    assert run_with_mock_cuda(measure_bytes_per_event, ascending_release).host_to_device < EMBEDDING_BYTES


def test_only_queries_and_lists_are_downloaded(ascending_release):
    assert run_with_mock_cuda(measure_bytes_per_event, ascending_release).device_to_host < 2 * EMBEDDING_BYTES


def measure_search_copies(item_count):
    files = ArtifactBundle()
    files.write_array(artifacts.ITEM_EMBEDDINGS, np.ones((item_count, 8), np.int16))
    retriever, before = DeviceRetriever(files, True, select_backend("cuda")), read_mock_cuda_counters()
    retriever.retrieve_candidates(SearchBatch.from_embeddings(np.ones((10, 8), np.float32)), LIST_LENGTH)
    return read_mock_cuda_counters().device_to_device - before.device_to_device


def test_scores_are_masked_in_place():
    assert run_with_mock_cuda(measure_search_copies, item_count := 50_000) < item_count


def measure_memory_after_swaps(stored_release):
    allocated_bytes = []
    for _ in range(5):
        release = LoadedRelease(stored_release, Settings(), select_backend("cuda"))
        serve_events(release)
        allocated_bytes.append(read_mock_cuda_counters().allocated)
    return allocated_bytes


def test_device_memory_does_not_grow_across_swaps(ascending_release):
    first, *later = run_with_mock_cuda(measure_memory_after_swaps, ascending_release)
    assert max(later) <= 1.01 * first

"""Times exact search on random unit vectors, beside torch's matmul and top-k, and checks it against fp32."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from nextpick.export.index_tuning import compute_overlap
from nextpick.features.transitions import BOOST_COLUMN_COUNT, MAX_SUCCESSOR_COUNT
from nextpick.models.base import EMBEDDING_DIM
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.device.retriever import DeviceRetriever
from nextpick.serving.retrieval.base import ItemFilter, SearchBatch
from nextpick.serving.retrieval.fixed_point import FIXED_POINT_SCALE
from nextpick.serving.runtime import Backend
from nextpick.sessions.session import MAX_SESSION_EVENTS

K = 20
SECONDS_PER_TIMING, MIN_REPEAT_COUNT = 1, 5
TORCH_SCORE_COUNT = 1 << 31  # in one chunk of queries
SESSION_LENGTH, ELIGIBLE_FRACTION, MAX_BOOST = 5, 0.7, 0.1


def measure_median_seconds(function: Callable[[], object]) -> float:
    """`function` must return host data, so that it waits for the device."""
    function()
    durations: list[float] = []
    while sum(durations) < SECONDS_PER_TIMING or len(durations) < MIN_REPEAT_COUNT:
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return float(np.median(durations))


def generate_unit_vectors(row_count: int, device: str) -> torch.Tensor:
    return torch.nn.functional.normalize(torch.randn(row_count, EMBEDDING_DIM, device=device))


def search_with_torch(queries: np.ndarray, table: torch.Tensor) -> np.ndarray:
    """Return the best items of `table`, whose row 0 is item 1. Like a retriever, it starts and ends on the host."""
    chunks = torch.from_numpy(queries).to(table).split(max(1, TORCH_SCORE_COUNT // len(table)))
    return torch.cat([(chunk @ table.T).topk(K).indices for chunk in chunks]).cpu().numpy() + 1


def compare_searches(item_count: int, query_count: int, backend: Backend, with_sessions: bool) -> dict[str, Any]:
    """Return each method's overlap with fp32, its lists a second in one batch, and its milliseconds for one query."""
    torch.manual_seed(0)
    queries, files = generate_unit_vectors(query_count, "cpu").numpy(), ArtifactBundle()
    table = (generate_unit_vectors(item_count + 1, backend.device_type) / float(FIXED_POINT_SCALE)).round_()
    files.write_array(artifacts.ITEM_EMBEDDINGS, table.short().cpu().numpy())
    table, retriever = table[1:].mul_(float(FIXED_POINT_SCALE)), DeviceRetriever(files, half=True, backend=backend)
    methods = {
        "torch_fp32": partial(search_with_torch, table=table),
        "torch_fp16": partial(search_with_torch, table=table.half()),
        "nextpick": lambda queries: retriever.retrieve_candidates(SearchBatch.from_embeddings(queries), K).item_indices,
    }
    exact_lists, values = search_with_torch(queries, table), dict[str, Any](item_count=item_count)
    for name, search in methods.items():
        values[name] = {
            "overlap": compute_overlap(search(queries), exact_lists),
            "lists_per_second": round(query_count / measure_median_seconds(partial(search, queries))),
            "single_query_milliseconds": 1000 * measure_median_seconds(partial(search, queries[:1])),
        }
    if with_sessions:
        values["lists_per_second_with_sessions"] = _time_session_search(files, queries, backend)
    return values


def _time_session_search(files: ArtifactBundle, queries: np.ndarray, backend: Backend) -> int:
    """Return the lists a second with all that a feed adds: transition boosts, exclusions and a filter."""
    rng, item_count = np.random.default_rng(0), len(files.read_array(artifacts.ITEM_EMBEDDINGS))
    shape = item_count, MAX_SUCCESSOR_COUNT
    boosts = rng.integers(int(MAX_BOOST / FIXED_POINT_SCALE), size=(*shape, BOOST_COLUMN_COUNT), dtype=np.int16)
    files.write_array(artifacts.SUCCESSORS, rng.integers(item_count, size=shape, dtype=np.int32))
    files.write_array(artifacts.SUCCESSOR_BOOSTS, boosts)
    session_items = np.zeros((len(queries), MAX_SESSION_EVENTS), np.int32)
    session_items[:, :SESSION_LENGTH] = rng.integers(1, item_count, (len(queries), SESSION_LENGTH))
    batch = SearchBatch(queries, session_items, session_items[:, :1])
    item_filter = ItemFilter((rng.random(item_count) < ELIGIBLE_FRACTION) & (np.arange(item_count) > 0))
    search = partial(DeviceRetriever(files, half=True, backend=backend).retrieve_candidates, batch, K, item_filter)
    return round(len(queries) / measure_median_seconds(search))

"""Exact retrieval from item embeddings in device memory. Only the finished lists are copied back."""

from functools import cache

import numpy as np

from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.serving.device.graphs import BLOCK_SIZE, INELIGIBLE_SCORE, build_penalty_graph, build_search_graph
from nextpick.serving.retrieval import kernels
from nextpick.serving.retrieval.base import ItemFilter, ScoredItems, SearchBatch
from nextpick.serving.retrieval.brute_force import add_overfetch
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings
from nextpick.serving.retrieval.transition_boosts import TransitionBoosts
from nextpick.serving.runtime import CPU, Backend, DeviceRows, InferenceSession
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask, split_into_chunks

WIDTH_ALIGNMENT = 8  # Tensor cores need it of a product's inner dimension.
ITEM_BATCH_SIZE = 1024  # embeddings that are transposed together, within the CPU cache
# The intermediate tensors of the search graph, for each member of a selected block and each exactly scored component.
BYTES_PER_MEMBER, BYTES_PER_COMPONENT = 16, 10


class DeviceRetriever:
    """A `Retriever` that gives the lists of an exact `EmbeddingRetriever`. With `half`, it searches in fp16."""

    def __init__(self, files: ArtifactBundle, half: bool, backend: Backend) -> None:
        self._backend, self._search_dtype = backend, np.dtype(np.float16 if half else np.float32)
        self.item_embeddings: ItemEmbeddings = files.read_array(artifacts.ITEM_EMBEDDINGS)
        item_count, width = self.item_embeddings.shape
        self._transitions, self._boost_totals = TransitionBoosts(files, item_count), np.zeros(item_count, np.float32)
        self._search_session, self._penalty_session = _open_shared_sessions(
            backend, self._search_dtype, self.item_embeddings.dtype
        )
        search_table = _build_search_table(self.item_embeddings, self._search_dtype)
        self._padded_width, self._padded_count = search_table.shape
        self._search_table = backend.to_device(search_table)
        self.device_embeddings = backend.to_device(self.item_embeddings)
        positions = np.arange(BLOCK_SIZE)[:, None]
        self._device_inputs = {
            "search_table": self._search_table,
            "item_embeddings": self.device_embeddings,
            "items_offsets": backend.to_device(positions * (self._padded_count // BLOCK_SIZE)),
            "blocks_offsets": backend.to_device(positions * (self._padded_count // BLOCK_SIZE**2)),
        }
        self._host_inputs = {
            "width": np.array([width]),
            "query_padding": np.array([0, 0, 0, self._padded_width - width]),
        }
        self._all_items = np.arange(item_count) > 0
        self._applied_mask: Mask | None = None

    def retrieve_candidates(
        self, batch: SearchBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        count, eligible = count + overfetch_count, item_filter.mask if item_filter else self._all_items
        item_indices, scores = np.zeros((len(batch), count), np.int64), np.empty((len(batch), count), np.float32)
        if not item_indices.size:
            return ScoredItems(item_indices, scores)
        self._apply_mask(eligible)
        candidate_count = min(add_overfetch(count), self._padded_count)
        adjusted_items, adjustments = self._compute_adjustments(batch, eligible, max(1, count - candidate_count))
        masked_items = np.hstack([adjusted_items, batch.excluded_items], dtype=np.int32)
        queries = batch.device_embeddings or DeviceRows(
            self._backend.to_device(batch.embeddings), np.arange(len(batch))
        )
        binding = self._search_session.io_binding()
        for name, value in (self._device_inputs | {"queries": queries.values}).items():
            binding.bind_ortvalue_input(name, value)
        # The binding may not copy, so these arrays must stay referenced until the graph has run.
        shared_inputs = self._host_inputs | {
            "groups_count": np.array([min(candidate_count, self._padded_count // BLOCK_SIZE**2)]),
            "blocks_count": np.array([min(candidate_count, self._padded_count // BLOCK_SIZE)]),
            "items_count": np.array([candidate_count]),
            "count": np.array([count]),
        }
        for rows in split_into_chunks(len(batch), self._get_chunk_size(candidate_count, masked_items.shape[1])):
            inputs = shared_inputs | {
                "query_rows": queries.rows[rows],
                "row_cells": np.arange(rows.stop - rows.start)[:, None, None] * np.array([1, 0]),
                "masked_items": masked_items[rows],
                "adjusted_items": adjusted_items[rows],
                "adjustments": adjustments[rows],
            }
            for name, values in inputs.items():
                binding.bind_cpu_input(name, values)
            binding.bind_ortvalue_output("best_items", CPU.to_device(item_indices[rows]))
            binding.bind_ortvalue_output("best_scores", CPU.to_device(scores[rows]))
            self._search_session.run_with_iobinding(binding)
        return ScoredItems(item_indices, scores)

    def score_candidates(self, batch: SearchBatch, item_indices: Ints) -> Floats:
        """It runs on the host, which scores a few given items in less time than a graph takes to launch."""
        inputs = self.item_embeddings, batch.embeddings, *self._get_session_inputs(batch)
        return kernels.score_items(*inputs, item_indices.astype(np.int32, "C"))

    def _get_session_inputs(self, batch: SearchBatch) -> tuple[Int32s, Int32s, Floats, Floats]:
        """Return the arguments of the scoring kernels that follow the table and the queries."""
        return batch.session_items, *self._transitions.gather_boosts(batch.session_items), self._boost_totals

    def _compute_adjustments(self, batch: SearchBatch, eligible: Mask, min_width: int) -> ScoredItems:
        """Return each query's distinct session items and boosted items, with their repeat biases plus boosts."""
        # Those sums are their scores in a table that has no columns.
        empty_table, no_candidates = self.item_embeddings[:, :0].copy(), np.zeros((len(batch), 0), np.int32)
        repeat_biases = batch.embeddings[:, self.item_embeddings.shape[1] :].copy()
        inputs = empty_table, repeat_biases, *self._get_session_inputs(batch)
        keys = kernels.compute_sort_keys(*inputs, batch.excluded_items, no_candidates, eligible, min_width)
        adjusted = ScoredItems(np.empty(keys.shape, np.int64), np.empty(keys.shape, np.float32))
        kernels.decode_top_keys(keys.view(np.int64), *adjusted)
        return adjusted

    def _apply_mask(self, eligible: Mask) -> None:
        """Overwrite the last row of the search table with a penalty for each item that is not `eligible`."""
        if eligible is self._applied_mask:
            return
        binding, dtype = self._penalty_session.io_binding(), self._search_dtype
        address = self._search_table.data_ptr() + (self._padded_width - 1) * self._padded_count * dtype.itemsize
        binding.bind_cpu_input("eligible", eligible)
        self._backend.bind_output(binding, "penalties", dtype, self._all_items.shape, address)
        self._penalty_session.run_with_iobinding(binding)
        self._applied_mask = eligible

    def _get_chunk_size(self, candidate_count: int, masked_count: int) -> int:
        """Return how many queries one run can take within the backend's `score_buffer_bytes`."""
        query_bytes = (
            self._padded_count * self._search_dtype.itemsize
            + min(candidate_count * BLOCK_SIZE, self._padded_count) * BYTES_PER_MEMBER
            + (candidate_count + masked_count) * self._padded_width * BYTES_PER_COMPONENT
        )
        return max(1, self._backend.score_buffer_bytes // query_bytes)


@cache
def _open_shared_sessions(
    backend: Backend, search_dtype: np.dtype, embedding_dtype: np.dtype
) -> tuple[InferenceSession, InferenceSession]:
    """Return the sessions of the search graph and the penalty graph.

    Each session has a memory arena that never shrinks. These graphs hold no weights, so all releases share them, and
    neither a swap nor a canary adds an arena of scores.
    """
    graphs = build_search_graph(search_dtype, embedding_dtype), build_penalty_graph(search_dtype)
    return backend.open_session(graphs[0]), backend.open_session(graphs[1])


def _build_search_table(item_embeddings: ItemEmbeddings, dtype: np.dtype) -> np.ndarray:
    """Return the transposed embeddings, scaled to at most 1 and padded to whole blocks.

    The last row holds penalties, which a query's padding of ones adds to the scores at no cost.
    """
    item_count, width = item_embeddings.shape
    shape = width + WIDTH_ALIGNMENT - width % WIDTH_ALIGNMENT, item_count + -item_count % BLOCK_SIZE**2
    table = np.zeros(shape, dtype)
    scale = np.float32(1 / max(float(item_embeddings.max()), -float(item_embeddings.min()), 1e-30))
    for rows in split_into_chunks(item_count, ITEM_BATCH_SIZE):
        table[:width, rows] = (item_embeddings[rows] * scale).T
    table[-1] = INELIGIBLE_SCORE
    return table

"""Brute-force search in reduced precision. It returns slightly more than `count` candidates for exact scoring."""

from typing import Protocol

import numpy as np

from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.serving.retrieval.top_k import select_top_k
from nextpick.serving.runtime import CPU, Backend, InferenceSession, OrtValue
from nextpick.utils.arrays import Floats, Int32s, Mask, split_into_chunks

BLOCK_SIZE = 16  # items under one maximum in the two-stage top-k
MIN_OVERFETCH_COUNT = 8  # extra candidates, which compensate for rounding
MIN_CHUNK_SIZE = 32  # queries that share one pass over the table
# Eight bits on both sides of a product overflow the 16-bit sums of CPUs without VNNI.
INT7_MAX = 63


class BruteForceSearch(Protocol):
    def find_candidates(self, embeddings: Floats, skipped_items: Int32s, eligible: Mask, count: int) -> Int32s:
        """Return [batch, any] items that include the best `count` eligible ones outside `skipped_items`."""


class Int8Search:
    """Scores every item with an 8-bit matrix product on the CPU."""

    def __init__(self, graph: bytes, item_count: int) -> None:
        self._session = CPU.open_session(graph)
        self._chunk_size = max(MIN_CHUNK_SIZE, CPU.score_buffer_bytes // (4 * item_count))

    def find_candidates(self, embeddings: Floats, skipped_items: Int32s, eligible: Mask, count: int) -> Int32s:
        count, min_score, candidates = add_overfetch(count), np.iinfo(np.int32).min, []
        for rows in split_into_chunks(len(embeddings), self._chunk_size):
            [scores] = self._session.run(["scores"], {"queries": embeddings[rows]})
            candidates.append(select_top_k(scores, skipped_items[rows], eligible, count, min_score))
        return np.concatenate(candidates)


class FloatSearch:
    """Scores every item in fp32, with a release's search graph."""

    def __init__(
        self, session: InferenceSession, backend: Backend, table: ItemEmbeddings, item_indices: Int32s | None = None
    ) -> None:
        """Search only `item_indices`, if given."""
        self._session, self._backend = session, backend
        if item_indices is None:
            item_indices = np.arange(len(table), dtype=np.int32)
        else:
            table = table[item_indices]
        # The graph takes whole blocks. The remainder is always a candidate, which avoids a padded copy.
        remainder = len(table) % BLOCK_SIZE
        self._remainder_items, self._item_indices = np.split(item_indices, [remainder])
        table = to_float32(table[remainder:])
        self._table = backend.to_device(table) if len(table) else None
        self._eligible: Mask | None = None
        self._penalties: OrtValue | None = None
        self._chunk_size = max(2 * MIN_CHUNK_SIZE, backend.score_buffer_bytes // (table.itemsize * max(1, len(table))))

    def find_candidates(self, embeddings: Floats, skipped_items: Int32s, eligible: Mask, count: int) -> Int32s:
        candidates = [np.broadcast_to(self._remainder_items, (len(embeddings), len(self._remainder_items)))]
        if self._table:
            if self._eligible is not eligible:
                penalties = np.where(eligible[self._item_indices], 0, np.finfo(np.float32).min / 2)
                self._eligible, self._penalties = eligible, self._backend.to_device(penalties.astype(np.float32))
            count = add_overfetch(count + int(np.count_nonzero(skipped_items, axis=1).max()))
            chunks = split_into_chunks(len(embeddings), self._chunk_size)
            candidates.append(np.vstack([self._run_graph(embeddings[rows], count) for rows in chunks]))
        return np.ascontiguousarray(np.hstack(candidates))

    def _run_graph(self, embeddings: Floats, count: int) -> Int32s:
        binding = self._session.io_binding()
        binding.bind_ortvalue_input("table", self._table)
        binding.bind_ortvalue_input("penalties", self._penalties)
        binding.bind_cpu_input("queries", embeddings)
        binding.bind_cpu_input("blocks", np.array([min(count, len(self._item_indices) // BLOCK_SIZE)]))
        binding.bind_cpu_input("count", np.array([min(count, len(self._item_indices))]))
        binding.bind_output("best")
        self._session.run_with_iobinding(binding)
        return self._item_indices.take(binding.copy_outputs_to_cpu()[0])


def add_overfetch(count: int) -> int:
    return count + MIN_OVERFETCH_COUNT + count // 8

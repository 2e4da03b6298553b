"""Recurrent steps whose item embeddings, hidden states and queries are in device memory."""

import numpy as np

from nextpick.serving.device.retriever import DeviceRetriever
from nextpick.serving.encoders.step_runner import StepRunner
from nextpick.serving.runtime import Backend, DeviceRows, InferenceSession
from nextpick.utils.arrays import Floats, Ints


class DeviceStepRunner(StepRunner):
    """`session` runs the result of `add_embedding_lookup`. After the first run, `states` is a stale host copy."""

    def __init__(self, session: InferenceSession, backend: Backend, retriever: DeviceRetriever) -> None:
        super().__init__(session, backend, retriever.item_embeddings)
        self._binding.bind_ortvalue_input("item_embeddings", retriever.device_embeddings)

    def reserve_rows(self, row_count: int) -> None:
        if self._bound_states and row_count > len(self.states):
            # The whole table crosses the bus twice, so it grows geometrically.
            self.states, row_count = self._bound_states.numpy().copy(), 2 * row_count
        super().reserve_rows(row_count)

    def compute_queries(
        self, inputs: Ints, sources: Ints, targets: Ints, batch_ends: list[int], output_rows: Ints | None
    ) -> tuple[Floats, DeviceRows]:
        queries = self._backend.allocate((len(inputs), self._query_width), np.float32)
        self._run_batches(inputs, sources, targets, batch_ends, queries.data_ptr())
        rows = np.arange(len(inputs)) if output_rows is None else output_rows
        # The search reads the device copy. The host copy is for repeat biases, negative items and ensembles.
        return queries.numpy().take(rows, axis=0), DeviceRows(queries, rows)

    def _gather_inputs(self, inputs: Ints) -> dict[str, np.ndarray]:
        return {"inputs": inputs}

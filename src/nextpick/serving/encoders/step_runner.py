"""Runs a release's step graph on a table of hidden states, which the graph updates in place."""

import numpy as np

from nextpick.features.sequence import ITEM_COLUMN
from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.serving.runtime import Backend, DeviceRows, InferenceSession, OrtValue
from nextpick.utils.arrays import Floats, Ints, ensure_capacity


class StepRunner:
    """Keeps the states, the item embeddings and the queries in host memory."""

    def __init__(self, session: InferenceSession, backend: Backend, item_embeddings: ItemEmbeddings) -> None:
        self._session, self._backend, self._item_embeddings = session, backend, item_embeddings
        self._binding = session.io_binding()
        self.states = np.zeros((1, session.get_inputs()[2].shape[1]), np.float32)
        self._bound_states: OrtValue | None = None
        self._query_width = session.get_outputs()[0].shape[1]

    def reserve_rows(self, row_count: int) -> None:
        if row_count > len(self.states):
            self._bound_states = None
            ensure_capacity(self.states, row_count, self.states.shape[1])

    def compute_queries(
        self, inputs: Ints, sources: Ints, targets: Ints, batch_ends: list[int], output_rows: Ints | None
    ) -> tuple[Floats, DeviceRows | None]:
        """Run the steps `inputs`, and return the queries of `output_rows`, or of all steps, and any device copy.

        Each step reads the state at its row of `sources`, and writes that of `targets`. Those between two of
        `batch_ends` run in parallel.
        """
        queries = np.empty((len(inputs), self._query_width), np.float32)
        self._run_batches(inputs, sources, targets, batch_ends, queries.ctypes.data)
        return queries if output_rows is None else queries.take(output_rows, axis=0), None

    def _gather_inputs(self, inputs: Ints) -> dict[str, np.ndarray]:
        """Return the graph's inputs that come from the host, apart from the rows of the states."""
        return {"inputs": inputs, "items": to_float32(self._item_embeddings.take(inputs[:, ITEM_COLUMN], axis=0))}

    def _run_batches(self, inputs: Ints, sources: Ints, targets: Ints, batch_ends: list[int], address: int) -> None:
        """Write the query of each step to the array at `address` on the backend's device."""
        binding, backend, width = self._binding, self._backend, self._query_width
        if not self._bound_states:
            self._bound_states = backend.to_device(self.states)
            binding.bind_ortvalue_input("states", self._bound_states)
            binding.bind_ortvalue_output("next_states", self._bound_states)
        for batch_start, batch_end in zip([0, *batch_ends], batch_ends, strict=False):
            for start in range(batch_start, batch_end, backend.step_batch_size):
                stop = min(start + backend.step_batch_size, batch_end)
                # The binding does not copy, so these arrays must stay referenced until the graph has run.
                arrays = self._gather_inputs(inputs[start:stop])
                arrays["read"], arrays["written"] = sources[start:stop], targets[start:stop]
                for name, values in arrays.items():
                    binding.bind_cpu_input(name, values)
                backend.bind_output(binding, "queries", np.float32, (stop - start, width), address + 4 * width * start)
                self._session.run_with_iobinding(binding)

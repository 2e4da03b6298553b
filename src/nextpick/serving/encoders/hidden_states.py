"""A table of recurrent hidden states, one row for each session, and the batched steps that advance it."""

from collections.abc import Sequence

import msgspec
import numpy as np
from numba import int32, int64

from nextpick.features.sequence import ITEM_COLUMN, REPEAT_DISTANCE_COLUMN, encode_interactions
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.serving.encoders.base import ComponentQueries
from nextpick.serving.encoders.step_runner import StepRunner
from nextpick.sessions.session import MAX_SESSION_EVENTS, Interaction
from nextpick.utils.arrays import Int32s, Ints, ensure_capacity
from nextpick.utils.jit import compile_eagerly, readonly_array

INITIAL_ROW = 0  # the state that every session starts from; never written


class Step(msgspec.Struct, gc=False):
    """Feeds `interaction` to the state in `source_row`, and writes the result to `target_row`."""

    source_row: int
    target_row: int
    previous_time: float
    user_id: str | None
    interaction: Interaction


class HiddenStateTable:
    def __init__(self, runner: StepRunner, index: VocabularyIndex) -> None:
        self._runner, self._index = runner, index
        self._session_items = np.zeros((1, MAX_SESSION_EVENTS), np.int32)
        self._row_count = 1  # above every row that holds a session

    def read_row(self, row: int) -> tuple[bytes, bytes]:
        """Return the hidden state and the item indices in `row`. It needs a backend that uses host memory."""
        return self._runner.states[row].tobytes(), self._session_items[row].tobytes()

    def write_row(self, row: int, hidden_state: bytes, session_items: bytes) -> None:
        """Restore the result of `read_row`. It must precede the first `run_steps`."""
        self._reserve_rows(row + 1)
        self._runner.states[row] = np.frombuffer(hidden_state, np.float32)
        self._session_items[row] = np.frombuffer(session_items, np.int32)

    def run_steps(self, steps: Sequence[Step], output_steps: Sequence[int] | None = None) -> ComponentQueries:
        """Run `steps` in order. Return the queries after `output_steps`, or after all."""
        target_list = [step.target_row for step in steps]
        sources, targets = np.array([step.source_row for step in steps]), np.array(target_list)
        inputs = self._encode_steps(steps)
        self._row_count = max(self._row_count, max(target_list) + 1)
        self._reserve_rows(self._row_count)
        session_items = _update_session_items(self._session_items, sources, targets, inputs)
        batch_ends, output_rows = [len(steps)], None
        if output_steps is not None or len(set(target_list)) < len(steps):
            order, batch_ends = _schedule_steps(sources, targets, first_temporary_row=self._row_count)
            self._reserve_rows(int(targets.max()) + 1)
            inputs, sources, targets, output_rows = inputs[order], sources[order], targets[order], order.argsort()
            if output_steps is not None:
                outputs = np.array(output_steps)
                output_rows, session_items = output_rows[outputs], session_items.take(outputs, axis=0)
        embeddings, device_embeddings = self._runner.compute_queries(inputs, sources, targets, batch_ends, output_rows)
        return ComponentQueries(embeddings, session_items[:, 0] > 0, session_items, device_embeddings)

    def _encode_steps(self, steps: Sequence[Step]) -> Ints:
        interactions = [step.interaction for step in steps]
        return encode_interactions(
            self._index,
            item_ids=[interaction.item_id for interaction in interactions],
            event_types=[interaction.event_type for interaction in interactions],
            timestamps=[interaction.timestamp for interaction in interactions],
            contexts=[interaction.context for interaction in interactions],
            previous_times=[step.previous_time for step in steps],
            user_ids=[step.user_id for step in steps],
        )

    def _reserve_rows(self, row_count: int) -> None:
        self._runner.reserve_rows(row_count)
        ensure_capacity(self._session_items, row_count, MAX_SESSION_EVENTS)


@compile_eagerly((int32[:, ::1], readonly_array(int64, 1), readonly_array(int64, 1), int64[:, ::1]))
def _update_session_items(table: Int32s, sources: Ints, targets: Ints, inputs: Ints) -> Int32s:
    """Prepend each step's item, if known, to its session's row of `table`, and return that row after each step.

    It also fills the repeat distance column of `inputs`.
    """
    result = np.empty((len(inputs), MAX_SESSION_EVENTS), np.int32)
    for step in range(len(inputs)):
        result[step, 0] = item = inputs[step, ITEM_COLUMN]
        previous, shifted = table[sources[step]], result[step, int(item > 0) :]
        for recency in range(MAX_SESSION_EVENTS):
            if not previous[recency] or previous[recency] == item:
                inputs[step, REPEAT_DISTANCE_COLUMN] = recency + 1 if previous[recency] else 0
                break
        for index in range(len(shifted)):
            shifted[index] = previous[index]
        for index in range(MAX_SESSION_EVENTS):
            table[targets[step], index] = result[step, index]
    return result


def _schedule_steps(sources: Ints, targets: Ints, first_temporary_row: int) -> tuple[Ints, list[int]]:
    """Order the steps into batches in which no row occurs twice. Return that order and the end of each batch.

    A step that reads INITIAL_ROW does not depend on the earlier steps of its row. Those are moved, in place, to
    temporary rows and run in parallel with it. A session is rebuilt at least every MAX_SESSION_EVENTS steps, which
    bounds the number of batches even for a bot.
    """
    by_row = targets.argsort(kind="stable")
    rows, positions = targets[by_row], np.arange(len(targets))
    is_first_of_row = np.diff(rows, prepend=INITIAL_ROW) != 0
    is_chain_start = is_first_of_row | (sources[by_row] == INITIAL_ROW)
    chain = is_chain_start.cumsum() - 1
    is_superseded = np.append(~is_first_of_row[is_chain_start][1:], False)
    rows = np.where(is_superseded[chain], first_temporary_row + is_superseded.cumsum()[chain] - 1, rows)
    targets[by_row], sources[by_row] = rows, np.where(is_chain_start, sources[by_row], rows)
    depths = positions - positions[is_chain_start][chain]
    return by_row[depths.argsort(kind="stable")], np.bincount(depths).cumsum().tolist()

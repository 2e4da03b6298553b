"""Sessions as training batches of nearly equal length, which need little padding."""

from copy import copy
from typing import NamedTuple, Self

import numpy as np

from nextpick.data.sequences import EncodedSessions
from nextpick.features.sequence import ITEM_COLUMN, REPEAT_DISTANCE_COLUMN, TIME_GAP_COLUMN
from nextpick.sessions.session import EVICTION_BATCH_SIZE, MAX_SESSION_EVENTS
from nextpick.utils.arrays import Ints, Mask


class WindowBatch(NamedTuple):
    inputs: Ints  # [batch, steps, columns]
    is_case: Mask  # [batch, steps]: the steps whose next item is to be predicted
    targets: Ints  # [cases]: those next items

    def get_recent_items(self) -> Ints:
        """Return [cases, steps]: each case's items so far, newest first and padded with 0."""
        rows, steps = self.is_case.nonzero()
        earlier_steps = steps[:, None] - np.arange(self.is_case.shape[1])
        return self.inputs[rows[:, None], earlier_steps.clip(0), ITEM_COLUMN] * (earlier_steps >= 0)


class SessionWindows:
    """The overlapping ranges of each session that the worker would encode, since it evicts a long session's events."""

    def __init__(self, sessions: EncodedSessions) -> None:
        self._sessions, self._inputs = sessions, sessions.inputs
        step_counts = sessions.lengths - 1
        eviction_counts = np.maximum(0, -((MAX_SESSION_EVENTS - step_counts) // EVICTION_BATCH_SIZE))
        window_counts = np.where(step_counts > 0, 1 + eviction_counts, 0)
        indices, ordinals = _enumerate_windows(window_counts)
        self.session_indices, offsets = indices, ordinals * EVICTION_BATCH_SIZE
        self.starts = sessions.starts[indices] + offsets
        self._lengths = np.minimum(step_counts[indices] - offsets, MAX_SESSION_EVENTS)
        # A later window begins with steps that are already cases of the previous window.
        self._overlaps = np.where(offsets > 0, MAX_SESSION_EVENTS - EVICTION_BATCH_SIZE, 0)
        self.case_counts = self._lengths - self._overlaps

    def __len__(self) -> int:
        return len(self.starts)

    def split_sessions_by_age(self) -> tuple[Ints, Ints]:
        """Return the indices of the new sessions, and of the old ones, that have a window."""
        sessions, is_new = np.unique(self.session_indices), self._sessions.is_new
        assert is_new is not None
        return sessions[is_new[sessions]], sessions[~is_new[sessions]]

    def draw_disjoint_windows(self, session_indices: Ints, rng: np.random.Generator) -> Self:
        """Return windows that cover each step of these sessions once, and cut a long session at a random offset.

        An epoch over them encodes half as many steps of a long session, and shows it in another context each time.
        """
        step_counts = self._sessions.lengths[session_indices] - 1
        shifts, is_long = np.zeros_like(step_counts), step_counts > MAX_SESSION_EVENTS
        shifts[is_long] = rng.integers(MAX_SESSION_EVENTS, size=is_long.sum())
        indices, ordinals = _enumerate_windows(-(-(step_counts + shifts) // MAX_SESSION_EVENTS))
        ends = (ordinals + 1) * MAX_SESSION_EVENTS - shifts[indices]
        offsets = np.maximum(0, ends - MAX_SESSION_EVENTS)
        windows = copy(self)
        windows.session_indices = session_indices[indices]
        windows.starts = self._sessions.starts[windows.session_indices] + offsets
        windows.case_counts = windows._lengths = np.minimum(ends, step_counts[indices]) - offsets
        windows._overlaps = np.zeros_like(offsets)
        return windows

    def make_batches(self, window_indices: Ints, case_count: int, rng: np.random.Generator) -> list[Ints]:
        """Split `window_indices` into shuffled batches of about `case_count` cases each."""
        order = rng.permutation(window_indices)
        order = order[np.argsort(self._lengths[order], kind="stable")]
        batches = np.split(order, np.flatnonzero(np.diff(self.case_counts[order].cumsum() // case_count)) + 1)
        return [batches[index] for index in rng.permutation(len(batches))]

    def get_batch(self, window_indices: Ints) -> WindowBatch:
        lengths = self._lengths[window_indices, None]
        steps = np.arange(lengths.max())
        positions = self.starts[window_indices, None] + np.minimum(steps, lengths - 1)
        inputs = self._inputs[positions]
        inputs[:, 0, TIME_GAP_COLUMN] = 0
        is_repeat = np.tril(inputs[:, :, None, ITEM_COLUMN] == inputs[:, None, :, ITEM_COLUMN], -1)
        inputs[..., REPEAT_DISTANCE_COLUMN] = (steps - (is_repeat * steps).max(2)) * is_repeat.any(2)
        is_case = (steps < lengths) & (steps >= self._overlaps[window_indices, None])
        return WindowBatch(inputs, is_case, self._inputs[positions[is_case] + 1, ITEM_COLUMN])


def _enumerate_windows(window_counts: Ints) -> tuple[Ints, Ints]:
    """Return each window's index into `window_counts`, and its ordinal among the windows with that index."""
    indices = np.repeat(np.arange(len(window_counts)), window_counts)
    return indices, np.arange(len(indices)) - (window_counts.cumsum() - window_counts)[indices]

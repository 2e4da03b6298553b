import numpy as np
import pytest

from nextpick.data.sequences import EncodedSessions
from nextpick.features.sequence import FIRST_CONTEXT_COLUMN, ITEM_COLUMN
from nextpick.models.sequential.windows import SessionWindows
from nextpick.sessions.session import MAX_SESSION_EVENTS, Session
from tests.support.synthetic_events import make_interaction


@pytest.mark.parametrize("length", [1, 2, 40, 41, 42, 61, 62, 105])
def test_each_target_occurs_once_after_the_items_that_the_worker_stores(length):
    inputs = np.zeros((length + 3, FIRST_CONTEXT_COLUMN), np.int64)
    inputs[3:, ITEM_COLUMN] = np.arange(1, length + 1)
    windows, prefixes = SessionWindows(EncodedSessions(inputs, np.array([3]), np.array([length]))), {}
    for window in range(len(windows)):
        batch = windows.get_batch(np.array([window]))
        for step, target in zip(np.flatnonzero(batch.is_case), batch.targets, strict=True):
            assert target not in prefixes
            prefixes[target] = batch.inputs[0, : step + 1, ITEM_COLUMN].tolist()
    session, expected = Session(), {}
    for item in range(1, length):
        session.add_interaction(make_interaction(str(item)))
        expected[item + 1] = [int(interaction.item_id) for interaction in session.get_interactions()]
    assert prefixes == expected


def test_disjoint_windows_hold_each_transition_once_at_varying_offsets():
    lengths, rng, cuts = np.array([1, 2, 41, 42, 105, 7]), np.random.default_rng(0), set()
    inputs = np.zeros((lengths.sum(), FIRST_CONTEXT_COLUMN), np.int64)
    inputs[:, ITEM_COLUMN], starts = np.arange(lengths.sum()), lengths.cumsum() - lengths
    for _ in range(20):
        windows = SessionWindows(EncodedSessions(inputs, starts, lengths)).draw_disjoint_windows(np.arange(5), rng)
        batch = windows.get_batch(np.arange(len(windows)))
        assert batch.targets.tolist() == np.setdiff1d(np.arange(starts[-1]), starts).tolist()
        assert (batch.inputs[batch.is_case, ITEM_COLUMN] == batch.targets - 1).all()
        assert batch.is_case.shape[1] == MAX_SESSION_EVENTS and np.count_nonzero(windows.session_indices == 2) == 1
        cuts.add(tuple(windows.starts))
    assert len(cuts) > 10

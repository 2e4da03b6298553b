from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.errors import NextpickError
from nextpick.releases.rollouts import ReleaseStatus, RolloutLog, RolloutState
from nextpick.storage.object_store import ObjectStore

OPERATIONS = {
    "promote": lambda state, release_id: state.promote_release(release_id, ""),
    "shadow": RolloutState.start_shadow,
    "canary": lambda state, release_id: state.start_canary(release_id, 10),
    "rollback": lambda state, release_id: state.roll_back(),
    "prune": lambda state, release_id: state.prune_releases(0),
}


def make_state(release_ids, promoted_ids):
    state = RolloutState(releases={release_id: ReleaseStatus("stored", "") for release_id in release_ids})
    for release_id in promoted_ids:
        state.promote_release(release_id, "")
    return state


def get_release_states(state):
    return {release_id: status.state for release_id, status in state.releases.items()}


def test_rollback_restores_previous_live_release():
    state = make_state("abc", promoted_ids="abc")
    state.roll_back()
    assert get_release_states(state) == {"a": "stored", "b": "live", "c": "rolled_back"}


def test_rollback_past_first_live_release_raises():
    state = make_state("abc", promoted_ids="abc")
    state.roll_back()
    state.roll_back()
    with pytest.raises(NextpickError, match="Nothing to roll back to"):
        state.roll_back()
    assert state.live == "a"


def test_rollback_pauses_rollouts_until_promotion():
    state = make_state("ab", promoted_ids="ab")
    state.roll_back()
    assert state.is_paused
    state.promote_release("a", "")
    assert not state.is_paused


def test_rollback_ends_canary_and_keeps_live_release():
    state = make_state("abc", promoted_ids="ab")
    state.start_canary("c", 10)
    state.roll_back()
    assert get_release_states(state) == {"a": "stored", "b": "live", "c": "rolled_back"}
    assert state.canary_config is None


def test_pruning_keeps_active_releases_and_rollback_target():
    state = make_state("abcdefgh", promoted_ids="abc")
    state.start_shadow("d")
    state.start_canary("e", 5)
    state.prune_releases(keep_count=1)
    assert (list(state.releases), state.previous_live_ids) == (list("bcdeh"), ["b"])


@given(st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), st.sampled_from("abcd")), max_size=20))
def test_invariants_hold_after_any_operations(steps):
    state = make_state("abcd", promoted_ids="a")
    for operation, release_id in steps:
        with suppress(NextpickError):
            OPERATIONS[operation](state, release_id)
        states = list(get_release_states(state).values())
        assert states.count("live") == 1 and states.count("canary") <= 1 and states.count("shadow") <= 1
        assert bool(state.canary_config) == bool(state.canary)
        assert set(state.previous_live_ids) <= state.releases.keys() - {state.live}


def test_log_of_newer_format_is_rejected(tmp_path):
    (store := ObjectStore(str(tmp_path))).create_file("feeds/next/log/00000001.json", b'{"format": 2}')
    with pytest.raises(NextpickError, match=r"format 2.*Upgrade"):
        RolloutLog(store, "next").read_state()

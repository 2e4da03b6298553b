"""One partition's state, and the format of its changelog records."""

import json
import time
from base64 import b64decode
from pathlib import Path

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.errors import NextpickError
from nextpick.sessions.session import Interaction
from nextpick.sessions.store import StoredSession
from nextpick.streams.worker.changelog import PartitionState
from nextpick.streams.worker.changelog_records import encode_session, truncate_changelog_record

RELEASED_CHANGELOG = Path(__file__).parents[3] / "fixtures/format_1/sessions.jsonl"


def create_state(key, session, epoch=1000):
    """Return a state whose next checkpoint writes `session` under `epoch`."""
    state = PartitionState()
    state.epoch, state.applied_offsets[0] = epoch, 17
    state.get_store(key)[key] = state.dirty_sessions[key] = session
    return state


def test_lagging_source_delays_eviction():
    state = PartitionState()
    state.begin_epoch([0, 1], time.time())
    state.sessions["s"] = state.dirty_sessions["s"] = StoredSession()
    for offset, (stream_times, is_kept) in enumerate([([10, 10], True), ([9000, 20], True), ([9000, 500], False)]):
        state.applied_offsets, state.stream_times = {0: offset, 1: offset}, dict(enumerate(stream_times))
        state.create_checkpoint(100, 100)
        assert ("s" in state.sessions) == is_kept


def test_format_1_is_restored():
    packed = msgpack.packb(["sku-1", "view", 5.0, None, "e1", 4.5])
    state = PartitionState()
    state.restore_records([(msgpack.packb([9, "s"]), msgpack.packb([1, packed, 1, 3, 5.0, "u", -4, [0, 17], 6.0]))])
    session = state.sessions["s"]
    assert session.get_interactions() == [Interaction("sku-1", "view", 5.0, None, "e1", 4.5)]
    assert (session.length, session.user_id, session.canary_assignment) == (3, "u", -4)
    assert not session.advance_offset(0, 17)


def test_later_format_is_rejected():
    with pytest.raises(NextpickError, match="format 2"):
        PartitionState().restore_records([(msgpack.packb([9, "t"]), msgpack.packb([2]))])


def test_released_records_are_encoded_to_the_same_bytes():
    lines = map(json.loads, RELEASED_CHANGELOG.read_text().splitlines())
    records = [(b64decode(line["key"]), b64decode(line["value"])) for line in lines if line["value"]]
    assert records
    for record_key, value in records:
        (state := PartitionState()).restore_records([(record_key, value)])
        if key := msgpack.unpackb(record_key)[1]:
            assert encode_session(state.get_store(key)[key]) == value
            written = create_state(key, state.get_store(key)[key], state.epoch).create_checkpoint(1, 1)
            assert record_key in [written_key for written_key, _, _ in written]
        elif state.applied_offsets:
            stored_offsets, state.applied_offsets = state.applied_offsets, {}
            state.create_checkpoint(1, 1)
            state.applied_offsets = stored_offsets
            assert state.create_checkpoint(1, 1) == [(record_key, value, None)]


@given(st.integers(1, 2**63), st.text(min_size=1, max_size=300))
def test_keys_have_the_bytes_that_version_0_1_0_wrote(epoch, key):
    """That version encoded with msgspec, and compaction compares keys as bytes."""
    records = create_state(key, StoredSession(), epoch).create_checkpoint(100, 100)
    assert [record_key for record_key, _, _ in records] == [
        msgspec.msgpack.encode((epoch, k)) for k in (None, key, None)
    ]


def test_canary_assignments_survive_a_worker_of_version_0_1_0():
    """That version requires format 1 with eight fields, and treats all of the seventh as applied offsets."""
    session = StoredSession(last_applied_offsets=(0, 17))
    session.get_feed_state("for_you").canary_assignment = -4
    _, (key, value, _), _ = create_state("s", session).create_checkpoint(100, 100)
    version, *fields, pairs, stream_time = msgpack.unpackb(value)
    assert (version, len(fields)) == (1, 6)

    old_session = StoredSession(last_applied_offsets=tuple(pairs))
    assert [old_session.advance_offset(*pair) for pair in [(0, 17), (0, 18), (5, 3)]] == [False, True, True]
    old_value = msgpack.packb([version, *fields, old_session.last_applied_offsets, stream_time])
    (restored := PartitionState()).restore_records([(key, old_value)])
    assert restored.sessions["s"].last_applied_offsets == (5, 3, 0, 18)
    assert restored.sessions["s"].get_feed_state("for_you").canary_assignment == -4


def test_archive_is_restored_with_canary_assignment():
    session = StoredSession(last_applied_offsets=(0, 17), archive=b"archived")
    session.get_feed_state("for_you").canary_assignment = -4
    (state := PartitionState()).restore_records([(msgpack.packb((1, "s")), encode_session(session))])
    restored = state.sessions["s"]
    assert (restored.archive, restored.last_applied_offsets) == (b"archived", (0, 17))
    assert restored.get_feed_state("for_you").canary_assignment == -4


def test_truncation_drops_archive_last():
    value = truncate_changelog_record(encode_session(StoredSession(archive=b"archived")))
    assert (value, truncate_changelog_record(value)) == (encode_session(StoredSession()), None)

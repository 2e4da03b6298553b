"""Checkpoints and recovery, with the real processor."""

import time
from functools import partial
from itertools import accumulate

import pytest
from aiokafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.settings import Duration, Settings
from nextpick.errors import NextpickError
from tests.support.processor_harness import ProcessorHarness, convert_to_consumer_records

start_worker = partial(ProcessorHarness, Settings(session_timeout=Duration(100)))
SIX_EVENTS = [("s", seconds) for seconds in range(6)]


def compact_changelog(changelog):
    last_indices = {key: index for index, (key, _, _) in enumerate(changelog)}
    return [
        (key, value, None) for index, (key, value, _) in enumerate(changelog) if value and last_indices[key] == index
    ]


@given(
    st.lists(st.tuples(st.sampled_from("abc"), st.sampled_from([1, 60])), min_size=1, max_size=30),
    st.lists(st.tuples(st.integers(0, 10), st.integers(0, 10), st.integers(0, 8), st.booleans()), max_size=5),
)
async def test_crash_at_any_checkpoint_record_applies_each_event_exactly_once(steps, crashes):
    session_ids, time_gaps = zip(*steps, strict=True)
    events = list(zip(session_ids, accumulate(time_gaps), strict=True))
    expected = start_worker().process_events(events)
    changelog, responses, offset = [], [], 0
    for checkpointed_count, pending_count, written_count, is_compacted in crashes:
        worker = start_worker(changelog)
        offset += checkpointed_count
        responses += worker.process_events(events, 0, offset).items()  # from 0, as if the commits were lost too
        changelog += await worker.write_checkpoint()
        responses += worker.process_events(events, offset, offset + pending_count).items()
        changelog += (await worker.write_checkpoint())[:written_count]
        changelog = compact_changelog(changelog) if is_compacted else changelog
    responses += start_worker(changelog).process_events(events).items()
    assert set(responses) == set(expected.items())


async def test_outputs_are_flushed_before_changelog_is_written():
    worker = start_worker()
    worker.process_events(SIX_EVENTS)
    offsets = await worker.processor.checkpointer.write_checkpoint()
    assert worker.producer.calls == [worker.topics.recommendations, "flush", worker.topics.sessions, "flush"]
    assert offsets == {TopicPartition(worker.topics.events, 0): 6}


async def test_batch_processed_during_checkpoint_is_not_committed():
    worker = start_worker()
    worker.process_events(SIX_EVENTS, 0, 2)

    async def process_while_flushing():
        worker.process_events(SIX_EVENTS, 2)

    worker.producer.flush = process_while_flushing
    assert await worker.processor.checkpointer.write_checkpoint() == {TopicPartition(worker.topics.events, 0): 2}
    assert start_worker(worker.producer.pop_records(worker.topics.sessions)).state.sessions["s"].length == 2


async def test_stalled_former_owner_cannot_overwrite_successor_after_compaction():
    stalled = start_worker()
    stalled.process_events(SIX_EVENTS, 0, 2)
    changelog = await stalled.write_checkpoint()
    stalled.process_events(SIX_EVENTS, 2, 3)
    successor = start_worker(changelog)
    successor.process_events(SIX_EVENTS, 2, 5)
    changelog += await successor.write_checkpoint() + await stalled.write_checkpoint()
    third_owner = start_worker(compact_changelog(changelog))
    assert third_owner.process_events(SIX_EVENTS) == {5: 6}
    assert len(compact_changelog(changelog + await third_owner.write_checkpoint())) == 2  # the session and the offsets


async def test_owner_stalled_before_first_write_has_lower_epoch_than_successor():
    successor = start_worker(claim_time=time.time() - 5)
    successor.process_events(SIX_EVENTS, 0, 5)
    stalled = start_worker(claim_time=time.time() - 20)
    stalled.process_events(SIX_EVENTS, 0, 2)
    changelog = compact_changelog(await successor.write_checkpoint() + await stalled.write_checkpoint())
    assert start_worker(changelog).process_events(SIX_EVENTS, 5) == {5: 6}


async def test_changelog_offset_advances_past_own_records():
    worker = start_worker()
    worker.process_events(SIX_EVENTS)
    changelog = await worker.write_checkpoint()
    assert worker.state.changelog_offset == len(changelog) - 1


async def test_changelog_offset_does_not_skip_records_of_another_writer():
    worker = start_worker()
    worker.producer.written_offsets[worker.changelog_partition] = range(1, 1)
    worker.process_events([("s", 1)])
    assert await worker.write_checkpoint()
    assert worker.state.changelog_offset == -1


@pytest.mark.parametrize("restored_count", range(5))
async def test_checkpoint_during_recovery_of_reassigned_partition_skips_no_record(restored_count):
    worker = start_worker()
    worker.process_events([(session_id, 1) for session_id in "abcd"])
    changelog = convert_to_consumer_records(await worker.write_checkpoint())
    worker.table.assign_partitions(set())
    worker.table.assign_partitions({0})
    worker.table.restore_partition(0, changelog[:restored_count], last_offset=restored_count - 1)
    assert await worker.write_checkpoint() == []
    worker.table.restore_partition(0, changelog, last_offset=len(changelog) - 1)
    assert set(worker.table.get_partition(0).sessions) == set("abcd")


async def test_idle_sessions_are_evicted_from_memory_and_changelog_by_stream_time():
    events = [("idle", 0), ("busy", 90), ("busy", 150)]
    worker, changelog = start_worker(), []
    for offset, expected in enumerate([{"idle"}, {"idle", "busy"}, {"busy"}]):
        worker.process_events(events, offset, offset + 1)
        changelog += await worker.write_checkpoint()
        assert set(worker.state.sessions) == set(start_worker(changelog).state.sessions) == expected


@pytest.mark.parametrize("lag_seconds", [0, 7200])
@pytest.mark.parametrize("future_times", [[10**10], [1, 10**10]], ids=["record_time", "event_time"])
async def test_future_timestamp_evicts_no_other_session(lag_seconds, future_times):
    now = time.time() - lag_seconds
    events = [("s", now), ("other", now), ("future", *future_times), ("s", now + 1)]
    worker = start_worker()
    for start, stop in (0, 1), (1 if lag_seconds else 2, 3):
        worker.process_events(events, start, stop)
        await worker.write_checkpoint()
    assert worker.process_events(events, 3) == {3: 2}


@pytest.fixture
async def two_event_changelog():
    worker = start_worker()
    worker.process_events([("s", 1), ("s", 2)])
    return await worker.write_checkpoint()


def test_session_continues_in_recreated_topic(two_event_changelog):
    assert start_worker(two_event_changelog, topic_id_hash=2).process_events([("s", 3)]) == {0: 3}


def test_new_event_at_applied_offset_raises(two_event_changelog):
    with pytest.raises(NextpickError, match="new events at offsets that the stored sessions have had"):
        start_worker(two_event_changelog).process_events([("s", 3)])

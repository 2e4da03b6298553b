from types import SimpleNamespace
from unittest.mock import patch

from aiokafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from nextpick.streams.worker import batch_sizer

EVENTS, FORWARDED = TopicPartition("events", 0), TopicPartition("forwarded", 0)


def split_fetch(fetch, seconds_per_byte):
    """Return the batches, and the simulated CPU time of each."""
    batches, durations = [], []
    with patch.object(batch_sizer, "time", SimpleNamespace(thread_time=lambda: sum(durations))):
        for batch in batch_sizer.BatchSizer("forwarded").split_fetch(fetch):
            batches.append(batch)
            durations.append(seconds_per_byte * sum(len(r.value) for records in batch.values() for r in records))
    return batches, durations


def make_records(count, byte_count):
    return [SimpleNamespace(offset=offset, timestamp=offset, value=bytes(byte_count)) for offset in range(count)]


LARGE_FETCH = {EVENTS: make_records(7000, 60), FORWARDED: make_records(50, 600)}


@given(st.integers(1, 3000), st.integers(1, 40), st.integers(1, 100_000), st.sampled_from([0, 1e-7, 1e-4]))
def test_batches_contain_every_record_once_in_order(event_count, forwarded_count, byte_count, seconds_per_byte):
    fetch = {EVENTS: make_records(event_count, 60), FORWARDED: make_records(forwarded_count, byte_count)}
    batches, _ = split_fetch(fetch, seconds_per_byte)
    assert all(all(batch.values()) for batch in batches)
    assert {key: [record for batch in batches for record in batch.get(key, ())] for key in fetch} == fetch


def test_slow_model_gets_batches_within_target_time():
    _, durations = split_fetch(LARGE_FETCH, 0.002 / 60)
    assert max(durations[1:]) <= batch_sizer.TARGET_BATCH_SECONDS * 1.01


def test_fast_model_gets_maximum_batch_size():
    batches, _ = split_fetch(LARGE_FETCH, 1e-7)
    assert [len(batch[EVENTS]) for batch in batches] == [500, 6000, 500]

from types import SimpleNamespace

from aiokafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from nextpick.streams.worker import input_order
from nextpick.streams.worker.input_order import PartitionMerger

FIRST, SECOND = TopicPartition("events", 0), TopicPartition("events", 1)


def make_records(timestamps, value=b""):
    return [SimpleNamespace(offset=offset, timestamp=time, value=value) for offset, time in enumerate(timestamps)]


def drain_logs(timestamps_by_partition, fetch_size, max_count):
    """Fetch the partitions in turn, and return their records and the batches that the merger releases."""
    logs = {TopicPartition("events", index): make_records(each) for index, each in enumerate(timestamps_by_partition)}
    merger, unfetched, batches = PartitionMerger(), dict(logs), []
    for _ in range(sum(map(len, logs.values()))):
        for partition, records in unfetched.items():
            merger.add_records({partition: records[:fetch_size]} if records else {})
            unfetched[partition] = records[fetch_size:]
            batches.append(merger.pop_ready_records([tp for tp in unfetched if unfetched[tp]], max_count))
    return logs, batches


@given(
    st.lists(st.lists(st.integers(0, 20), max_size=15).map(sorted), max_size=4), st.integers(1, 9), st.integers(1, 9)
)
def test_batches_ascend_in_record_time(timestamps, fetch_size, max_count):
    _, batches = drain_logs(timestamps, fetch_size, max_count)
    times = [sorted(record.timestamp for records in batch.values() for record in records) for batch in batches]
    assert [time for each in times for time in each] == sorted(time for each in timestamps for time in each)
    assert all(len(each) <= max_count for each in times)


@given(
    st.lists(st.lists(st.sampled_from([None, -1, 0, 1, 2, 2**63 - 1]), max_size=15), max_size=4),
    st.integers(1, 9),
    st.integers(1, 9),
)
def test_unordered_times_keep_every_record_in_offset_order(timestamps, fetch_size, max_count):
    logs, batches = drain_logs(timestamps, fetch_size, max_count)
    assert {tp: [record for batch in batches for record in batch.get(tp, ())] for tp in logs} == logs


def test_unavailable_partition_is_awaited_once(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(input_order, "time", clock)
    merger, batch = PartitionMerger(), {FIRST: make_records([5])}
    merger.add_records(batch)
    assert merger.pop_ready_records([SECOND], 10) == merger.pop_ready_records([SECOND], 10) == {}
    clock.monotonic = lambda: input_order.MAX_WAIT_SECONDS
    assert [merger.pop_ready_records([SECOND], 10) for _ in range(2)] == [{}, batch]
    merger.add_records(batch)
    assert merger.pop_ready_records([SECOND], 10) == batch


def test_large_records_fill_a_buffer():
    merger = PartitionMerger()
    merger.add_records({FIRST: make_records([1] * 3, bytes(1 << 20)), SECOND: make_records([1] * 3)})
    assert merger.find_full_partitions() == {FIRST}

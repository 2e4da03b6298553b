"""Orders the events topic's partitions by record time, so that a backlog's purchases precede later events.

Each partition keeps its offset order. Its record times are assumed to ascend; if not, the order is approximate.
"""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from math import inf

from aiokafka import ConsumerRecord, TopicPartition

type RecordBatch = Mapping[TopicPartition, Sequence[ConsumerRecord]]

MAX_WAIT_SECONDS = 1  # for a partition that has unread records and delivers none, as when its broker is down
MAX_BUFFERED_RECORDS, MAX_BUFFERED_BYTES = 6000, 2 << 20  # for each partition; one more fetch can exceed them
_RECORD_TIMES = range(2**63 - 1)  # milliseconds


class PartitionMerger:
    """Buffers fetched records until no partition with unread records can have an earlier one."""

    def __init__(self) -> None:
        self._buffers: RecordBatch = {}  # none is empty
        self._last_record_times: dict[TopicPartition, int] = {}
        self._mean_record_bytes: dict[TopicPartition, float] = {}
        self._timed_out_partitions: set[TopicPartition] = set()  # not waited for until they deliver a record
        self._wait_start_time: float | None = None

    @property
    def may_have_ready_records(self) -> bool:
        return bool(self._buffers) and self._wait_start_time is None

    def add_records(self, batch: RecordBatch) -> None:
        extended_buffers = {tp: [*self._buffers.get(tp, ()), *records] for tp, records in batch.items()}
        self._buffers = {**self._buffers, **extended_buffers}
        for partition, records in batch.items():
            self._last_record_times[partition] = _get_record_time(records[-1])
            sample = records[:: len(records) // 16 + 1]
            self._mean_record_bytes[partition] = sum(len(record.value or b"") for record in sample) / len(sample)
            self._timed_out_partitions.discard(partition)

    def pop_ready_records(self, lagging_partitions: Iterable[TopicPartition], max_count: int) -> RecordBatch:
        """Remove and return up to `max_count` of the oldest records. `lagging_partitions` have unfetched records."""
        last_times = self._last_record_times
        awaited = set(lagging_partitions) - self._timed_out_partitions
        watermark = min((last_times.get(partition, -1) for partition in awaited), default=inf)
        ready = {
            partition: records if last_times[partition] <= watermark else records[: _count_until(records, watermark)]
            for partition, records in self._buffers.items()
        }
        batch, _ = split_oldest_records(ready, max_count)
        _, self._buffers = _split_records(self._buffers, {tp: len(records) for tp, records in batch.items()})
        if batch or not self._buffers:
            self._wait_start_time = None
        elif self._wait_start_time is None:
            self._wait_start_time = time.monotonic()
        elif time.monotonic() - self._wait_start_time >= MAX_WAIT_SECONDS:
            self._timed_out_partitions |= awaited - self._buffers.keys()
            self._wait_start_time = None
        return batch

    def get_buffered_offsets(self) -> dict[TopicPartition, int]:
        """Return the first buffered offset of each partition that has one. No later offset may be committed."""
        return {partition: records[0].offset for partition, records in self._buffers.items()}

    def find_full_partitions(self) -> set[TopicPartition]:
        """Return the partitions that must not be fetched until their buffers shrink."""
        return {
            partition
            for partition, records in self._buffers.items()
            if len(records) >= MAX_BUFFERED_RECORDS
            or len(records) * self._mean_record_bytes[partition] >= MAX_BUFFERED_BYTES
        }


def count_records(batch: RecordBatch) -> int:
    return sum(map(len, batch.values()))


def split_oldest_records(batch: RecordBatch, max_count: int) -> tuple[RecordBatch, RecordBatch]:
    """Return the oldest `max_count` records of `batch`, as a prefix of each partition, and the other records."""
    if count_records(batch) <= max_count:
        return {partition: records for partition, records in batch.items() if records}, {}
    # A binary search for the cutoff time costs far less than a merge, which would read every record's time.
    cutoff = bisect_left(
        _RECORD_TIMES, max_count, key=lambda limit: sum(_count_until(records, limit) for records in batch.values())
    )
    counts = {partition: _count_until(records, cutoff - 1) for partition, records in batch.items()}
    remaining_count = max_count - sum(counts.values())
    for partition, records in batch.items():  # the records at the cutoff fill the rest
        added_count = min(remaining_count, _count_until(records, cutoff) - counts[partition])
        counts[partition] += added_count
        remaining_count -= added_count
    return _split_records(batch, counts)


def _split_records(batch: RecordBatch, counts: Mapping[TopicPartition, int]) -> tuple[RecordBatch, RecordBatch]:
    """Return the first `counts[partition]` records of each partition, and the rest. Empty parts are omitted."""
    heads = {partition: batch[partition][:count] for partition, count in counts.items() if count}
    tails = {tp: tail for tp, records in batch.items() if (tail := records[counts.get(tp, 0) :])}
    return heads, tails


def _count_until(records: Sequence[ConsumerRecord], max_record_time: float) -> int:
    return bisect_right(records, max_record_time, key=_get_record_time)


def _get_record_time(record: ConsumerRecord) -> int:
    return max(record.timestamp or 0, 0)  # a record with no time has -1 or None

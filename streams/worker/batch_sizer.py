"""Splits a fetch into batches that each take a short time, so that slow models cannot delay the group's heartbeats."""

import time
from collections.abc import Iterator, Sequence

from aiokafka import ConsumerRecord, TopicPartition

from nextpick.streams.worker.input_order import RecordBatch as RecordBatch
from nextpick.streams.worker.input_order import count_records, split_oldest_records

MAX_FETCH_RECORDS = 6000
TARGET_BATCH_SECONDS = 0.15
MIN_BATCH_SIZE, INITIAL_BATCH_SIZE, MAX_BATCH_SIZE = 64, 500, MAX_FETCH_RECORDS  # events
FORWARDED_EVENT_BYTES = 60  # typical size, used to estimate the number of events in a forwarded record


class BatchSizer:
    def __init__(self, forwarded_topic: str) -> None:
        self._forwarded_topic = forwarded_topic
        self._batch_size = INITIAL_BATCH_SIZE

    def split_fetch(self, fetch: RecordBatch) -> Iterator[RecordBatch]:
        """Yield the events, oldest first, and then the forwarded records.

        The CPU time that the caller spends on each batch sets the size of the next.
        """
        forwarded = {tp: records for tp, records in fetch.items() if tp.topic == self._forwarded_topic}
        events: RecordBatch = {tp: records for tp, records in fetch.items() if tp not in forwarded}
        while count_records(events) > self._batch_size:
            oldest_events, events = split_oldest_records(events, self._batch_size)
            yield from self._time_batch(oldest_events, self._batch_size)
        batch: dict[TopicPartition, Sequence[ConsumerRecord]] = {}
        event_count = 0
        for topic_partition, records in {**events, **forwarded}.items():
            events_per_record = 1
            if topic_partition.topic == self._forwarded_topic:
                byte_count = sum(len(record.value or b"") for record in records)
                events_per_record += byte_count // (FORWARDED_EVENT_BYTES * len(records))
            while records:
                record_count = max(1, (self._batch_size - event_count) // events_per_record)
                batch[topic_partition], records = records[:record_count], records[record_count:]
                event_count += events_per_record * len(batch[topic_partition])
                if records or event_count >= self._batch_size:
                    yield from self._time_batch(batch, event_count)
                    batch, event_count = {}, 0
        if batch:
            yield from self._time_batch(batch, event_count)

    def _time_batch(self, batch: RecordBatch, event_count: int) -> Iterator[RecordBatch]:
        start_time = time.thread_time()
        yield batch
        if event_count >= MIN_BATCH_SIZE:  # the time of a smaller batch is mostly fixed overhead
            target_size = int(event_count * TARGET_BATCH_SECONDS / (time.thread_time() - start_time + 1e-9))
            self._batch_size = max(MIN_BATCH_SIZE, min(MAX_BATCH_SIZE, target_size))

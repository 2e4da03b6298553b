"""Decodes Kafka records into events and profile updates. Invalid records go to the dead-letter topic."""

import time
from collections.abc import Sequence

from aiokafka import ConsumerRecord, TopicPartition

from nextpick.config.settings import Settings
from nextpick.records.codecs import make_event_decoder
from nextpick.records.events import MAX_EPOCH_SECONDS, BadEvent, convert_record_time
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.kafka.undated import is_undated
from nextpick.streams.worker.batch_sizer import RecordBatch
from nextpick.streams.worker.batches import (
    ITEM_INDEX_BITS,
    Envelope,
    SourceBatch,
    make_profile_source_id,
    make_source_id,
)
from nextpick.streams.worker.dead_letters import DeadLetterPublisher
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.repartition import decode_forwarded

_MAX_TIMESTAMP_MS = int(MAX_EPOCH_SECONDS * 1000)


class RecordDecoder:
    def __init__(
        self,
        settings: Settings,
        partition_count: int,
        erasures: ErasureLog,
        dead_letters: DeadLetterPublisher,
        metrics: WorkerMetrics,
    ) -> None:
        self._events_topic, self._decode_event = Topics.from_settings(settings).events, make_event_decoder(settings)
        self._partition_count, self._erasures = partition_count, erasures
        self._dead_letters, self._metrics = dead_letters, metrics

    def decode_records(self, batch: RecordBatch, topic_id_hash: int) -> list[SourceBatch]:
        """Return a batch for each partition of the events topic, which has `topic_id_hash`, and forwarded record."""
        decoded = []
        for topic_partition, records in batch.items():
            if topic_partition.topic == self._events_topic:
                decoded.append(self._decode_events(topic_partition, records, topic_id_hash))
                continue
            for record in records:
                try:
                    decoded.append(self._decode_forwarded_record(topic_partition, record))
                except BadEvent as error:
                    self._dead_letters.log_and_publish_record(topic_partition, record, str(error))
        return decoded

    def _decode_events(
        self, topic_partition: TopicPartition, records: Sequence[ConsumerRecord], topic_id_hash: int
    ) -> SourceBatch:
        decode_event, now, erasures = self._decode_event, time.time(), self._erasures
        has_erasures, envelopes = erasures.count > 0, []
        for record in records:
            # The common case is inlined to save a call. The time is negative if the record has none.
            timestamp = record.timestamp
            is_milliseconds = timestamp is not None and timestamp < _MAX_TIMESTAMP_MS
            record_time = timestamp / 1000 if is_milliseconds else convert_record_time(timestamp)
            try:
                events = decode_event(record.value, record_time if record_time >= 0 else now, record.headers)
            except BadEvent as error:
                self._dead_letters.publish_record(topic_partition, record, str(error))
                continue
            if not events:
                self._metrics.ignored.inc()
            offset = record.offset << ITEM_INDEX_BITS
            for event in events:
                # Forwarded events have no headers, so undated events are checked before they are forwarded.
                if has_erasures and is_undated(record) and erasures.get_cutoff(event.user_id, event.session_id) > 0:
                    self._metrics.erased.inc()
                else:
                    envelopes.append(Envelope(offset, record_time, event))
                offset += 1
        source_id = make_source_id(topic_id_hash, topic_partition.partition)
        return SourceBatch(topic_partition, topic_partition.partition % self._partition_count, source_id, envelopes)

    def _decode_forwarded_record(self, topic_partition: TopicPartition, record: ConsumerRecord) -> SourceBatch:
        partition = topic_partition.partition
        message = decode_forwarded(record.value, partition, self._partition_count)
        source_id = message.source_id
        if message.profile_updates:
            source_id = make_profile_source_id(source_id, message.sender)
        return SourceBatch(topic_partition, partition, source_id, message.events, message.profile_updates, record)

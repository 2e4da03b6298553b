"""Publishes invalid records unchanged to the dead-letter topic, with the reason in a header."""

import logging
from typing import TYPE_CHECKING

from aiokafka import ConsumerRecord, TopicPartition

from nextpick.streams.kafka.producer import BufferedProducer, ProducerRecord

if TYPE_CHECKING:  # The trainer builds dead letters too, and has no metrics.
    from nextpick.streams.worker.metrics import WorkerMetrics

log = logging.getLogger(__name__)

MAX_REASON_LENGTH = 1000
TRUNCATION_NOTICE = b"; only its start is kept"
# Every dead letter ends with these headers, after those of the original record.
HEADER_NAMES = "reason", "topic", "partition", "offset"


class DeadLetterPublisher:
    def __init__(self, topic: str, partition_count: int, producer: BufferedProducer, metrics: WorkerMetrics) -> None:
        self._topic, self._partition_count, self._producer, self._metrics = topic, partition_count, producer, metrics

    def publish_record(self, topic_partition: TopicPartition, record: ConsumerRecord, reason: str) -> None:
        partition = topic_partition.partition % self._partition_count
        self._producer.enqueue_records(self._topic, partition, [build_dead_letter(topic_partition, record, reason)])
        self._metrics.dead_letters.inc()

    def log_and_publish_record(self, topic_partition: TopicPartition, record: ConsumerRecord, reason: str) -> None:
        """Publish a record of an internal topic, where an invalid record is a fault that an operator should see."""
        log.error("Sending %s:%d offset %d to the dead letters: %s", *topic_partition, record.offset, reason)
        self.publish_record(topic_partition, record, reason)


def build_dead_letter(topic_partition: TopicPartition, record: ConsumerRecord, reason: str) -> ProducerRecord:
    details = reason[:MAX_REASON_LENGTH], *topic_partition, record.offset
    headers = [(name, value) for name, value in record.headers if name not in HEADER_NAMES]
    headers += zip(HEADER_NAMES, (str(detail).encode(errors="replace") for detail in details), strict=True)
    return record.key, record.value, headers


def truncate_dead_letter(record: ProducerRecord) -> ProducerRecord | None:
    """Halve the largest of the key, the value and the original headers. Return None if all three are empty."""
    key, value, headers = record
    assert headers is not None
    *original_headers, (_, reason), topic, partition, offset = headers
    key_size, value_size = len(key or b""), len(value or b"")
    header_size = sum(1 + len(name) + len(content or b"") for name, content in original_headers)
    if value and value_size >= max(key_size, header_size):
        value = value[: value_size // 2]
    elif key and key_size >= header_size:
        key = key[: key_size // 2]
    elif original_headers:
        original_headers = original_headers[: len(original_headers) // 2]
    else:
        return None
    reason = reason.removesuffix(TRUNCATION_NOTICE) + TRUNCATION_NOTICE
    return key, value, [*original_headers, ("reason", reason), topic, partition, offset]

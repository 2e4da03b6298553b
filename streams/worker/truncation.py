"""Truncates a record that does not fit its topic even when compressed.

The worker would otherwise exit, and fail on the same record after every restart.
"""

import logging

import msgspec

from nextpick.streams.kafka.producer import ProducerRecord
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.changelog_records import truncate_changelog_record
from nextpick.streams.worker.dead_letters import truncate_dead_letter
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.repartition import truncate_forwarded_record

log = logging.getLogger(__name__)

# Every record can be truncated to this size. A topic that rejects a smaller record is misconfigured.
MIN_TRUNCATED_BYTES = 60_000


class RecordTruncator:
    def __init__(self, topics: Topics, metrics: WorkerMetrics) -> None:
        self._topics, self._metrics = topics, metrics

    def truncate_record(self, topic: str, record: ProducerRecord) -> ProducerRecord | None:
        """Return `record` with about half of its content, or None if it must not be truncated further."""
        key, value, headers = record
        if topic == self._topics.dead_letters:
            truncated = truncate_dead_letter(record)
        elif value is None or len(key or b"") + len(value) <= MIN_TRUNCATED_BYTES:
            truncated = None
        else:
            truncated_value = self._truncate_value(topic, value)
            truncated = None if truncated_value is None else (key, truncated_value, headers)
        if truncated:
            self._metrics.truncations.labels(topic).inc()
            log.warning("Truncating a record with a %d-byte value, which does not fit in %s", len(value or b""), topic)
        return truncated

    def _truncate_value(self, topic: str, value: bytes) -> bytes | None:
        if topic == self._topics.sessions:
            return truncate_changelog_record(value)
        if topic == self._topics.forwarded:
            return truncate_forwarded_record(value)
        if topic.startswith(self._topics.recommendations):
            return _truncate_recommendation(value)
        return None


def _truncate_recommendation(value: bytes) -> bytes | None:
    """Keep the higher-ranked half of the recommended items. Return None if there is at most one."""
    fields = msgspec.json.decode(value)
    if not (item_count := len(fields["items"]) // 2):
        return None
    return msgspec.json.encode(fields | {name: fields[name][:item_count] for name in ("items", "scores")})

"""Reads previews of the latest dead letters."""

import asyncio
from collections.abc import Mapping

import msgspec
from aiokafka import ConsumerRecord, TopicPartition

from nextpick.config.settings import Settings
from nextpick.streams.kafka.connections import open_consumer
from nextpick.streams.kafka.topics import Topics

MAX_DEAD_LETTERS = 10
PREVIEW_BYTES = 300
MAX_BYTES_PER_READ = 1 << 20  # beyond this, older dead letters are deferred to the next read
READ_TIMEOUT_SECONDS = 10


class DeadLetterPreview(msgspec.Struct):
    timestamp: float
    reason: str
    source: str  # topic:partition:offset
    byte_count: int
    preview: str


class DeadLetterReader:
    def __init__(self, settings: Settings, partition_counts: Mapping[str, int]) -> None:
        self._settings, topic = settings, Topics.from_settings(settings).dead_letters
        self._partitions = [TopicPartition(topic, index) for index in range(partition_counts[topic])]
        self._cache: dict[tuple[TopicPartition, int], DeadLetterPreview] = {}  # by partition and offset

    async def read_latest(self) -> list[DeadLetterPreview]:
        """Return the previews, newest first. A dead letter may have many megabytes, so each is fetched alone, once."""
        async with (
            asyncio.timeout(READ_TIMEOUT_SECONDS),
            open_consumer(self._settings, max_partition_fetch_bytes=1, fetch_max_wait_ms=10) as consumer,
        ):
            consumer.assign(self._partitions)
            consumer.pause(*self._partitions)
            first_offsets = await consumer.beginning_offsets(self._partitions)
            keys = [
                (partition, offset)
                for partition, end_offset in (await consumer.end_offsets(self._partitions)).items()
                for offset in range(first_offsets[partition], end_offset)[::-1][:MAX_DEAD_LETTERS]
            ]
            self._cache = {key: preview for key, preview in self._cache.items() if key in keys}
            fetched_bytes = 0
            for partition, offset in keys:
                if (partition, offset) not in self._cache and fetched_bytes < MAX_BYTES_PER_READ:
                    consumer.seek(partition, offset)
                    consumer.resume(partition)
                    preview = self._cache[partition, offset] = _build_preview(await consumer.getone(partition))
                    consumer.pause(partition)
                    fetched_bytes += preview.byte_count
        previews = [self._cache[key] for key in keys if key in self._cache]
        return sorted(previews, key=lambda preview: -preview.timestamp)[:MAX_DEAD_LETTERS]


def _build_preview(record: ConsumerRecord) -> DeadLetterPreview:
    headers = {name: _format_prefix(value) for name, value in record.headers}
    source = ":".join(headers.get(name, "?") for name in ("topic", "partition", "offset"))
    reason, value = headers.get("reason", ""), record.value or b""
    return DeadLetterPreview(record.timestamp / 1000, reason, source, len(value), _format_prefix(value))


def _format_prefix(content: bytes | None) -> str:
    """Return the first PREVIEW_BYTES of `content`, with invalid UTF-8 and unprintable characters escaped."""
    text = (content or b"")[:PREVIEW_BYTES].decode(errors="backslashreplace")
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)

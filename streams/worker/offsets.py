"""The group's offsets in its input topics. An offset is valid only for the topic id under which it was read."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Container, Mapping
from contextlib import suppress
from math import inf

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.structs import OffsetAndMetadata

from nextpick.streams.kafka.consumers import Offsets
from nextpick.streams.kafka.topic_metadata import format_topic_label
from nextpick.streams.worker.watchdog import ProgressIndicators

COMMIT_TIMEOUT_SECONDS = 3
MAX_FETCH_GAP_SECONDS = 0.5  # in a longer gap between two fetches, a topic could be deleted and refilled unnoticed

type TopicIdHashes = dict[str, int]  # by topic name


class OffsetTracker:
    """Tracks the offsets of one assignment. It is created when the recovery of that assignment is complete."""

    def __init__(
        self,
        consumer: AIOKafkaConsumer,
        fetch_topic_id_hashes: Callable[[], Awaitable[TopicIdHashes]],
        topic_id_hashes: TopicIdHashes,
        committed_offsets: Mapping[TopicPartition, OffsetAndMetadata | None],
        send_commit: Callable[[dict[TopicPartition, OffsetAndMetadata]], Awaitable[bool]],
    ) -> None:
        self._consumer, self._fetch_topic_id_hashes, self._send_commit = consumer, fetch_topic_id_hashes, send_commit
        self.topic_id_hashes = topic_id_hashes
        self.claim_time = time.time()
        # None means the earliest offset. An offset that an operator's tool has set has no label, and is accepted.
        self.start_offsets = {
            partition: commit.offset if commit and commit.metadata in ("", self._get_label(partition)) else None
            for partition, commit in committed_offsets.items()
        }
        self._durable_offsets: Offsets = {}
        self._committed_offsets: Offsets = {}
        self._last_fetch_time = -inf

    def request_topic_check(self) -> None:
        """Make the next `check_topic_ids` query the brokers."""
        self._last_fetch_time = -inf

    async def check_topic_ids(self) -> bool:
        """Return whether the topics still have `topic_id_hashes`. Call this after each fetch."""
        previous_fetch_time, self._last_fetch_time = self._last_fetch_time, time.monotonic()
        if self._last_fetch_time - previous_fetch_time < MAX_FETCH_GAP_SECONDS:
            return True
        return await self._fetch_topic_id_hashes() == self.topic_id_hashes

    def compute_lag(self, positions: Offsets) -> int:
        get_high_watermark = self._consumer.highwater
        return sum(max(0, (get_high_watermark(partition) or 0) - offset) for partition, offset in positions.items())

    def get_progress(self, excluded_partitions: Container[TopicPartition]) -> ProgressIndicators:
        return {
            "Kafka does not serve {}:{}.".format(*partition): self._consumer.last_poll_timestamp(partition)
            for partition in self.start_offsets
            if partition not in excluded_partitions
        }

    async def commit_offsets(self, offsets: Offsets) -> None:
        """Try to commit. A lost commit only causes replays, which are skipped, so it must not block a rebalance."""
        for partition, offset in offsets.items():
            self._durable_offsets[partition] = max(offset, self._durable_offsets.get(partition, 0))
        if pending := dict(self._durable_offsets.items() - self._committed_offsets.items()):
            labelled = {tp: OffsetAndMetadata(offset, self._get_label(tp)) for tp, offset in pending.items()}
            with suppress(TimeoutError):
                async with asyncio.timeout(COMMIT_TIMEOUT_SECONDS):
                    if await self._send_commit(labelled):
                        self._committed_offsets |= pending

    def _get_label(self, topic_partition: TopicPartition) -> str:
        return format_topic_label(topic_partition.topic, self.topic_id_hashes[topic_partition.topic])

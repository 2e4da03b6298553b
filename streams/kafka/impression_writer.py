"""Writes a worker's impressions to Kafka at least once, without making a request wait for the broker.

An impression is in the spool before its response is sent, and leaves it when Kafka has acknowledged it. The spool of a
killed worker is sent by the next process on that host. `scan_impressions` drops the duplicates that this can cause.
"""

import asyncio
import logging
import random
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, Self
from zlib import crc32

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.streams.kafka.connections import open_client, open_producer
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.spool import SpoolFile, list_unlocked_files, prune_spool
from nextpick.streams.kafka.topic_metadata import describe_topics, format_topic_label
from nextpick.streams.kafka.topics import Topics
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

# A produce request costs about as much CPU as a recommendation, so frequent ones would raise the tail latency.
LINGER_SECONDS = 0.2
RECOVERY_INTERVAL_SECONDS = 5
CLOSE_TIMEOUT_SECONDS = 5
MAX_OPEN_BATCH_BYTES = 16 << 20  # bounds the memory while the previous batch waits for an unresponsive broker


@dataclass
class _Batch:
    values: list[bytes] = field(default_factory=list)
    spool_file: SpoolFile | None = None
    byte_count: int = 0

    def release_spool(self) -> None:
        if self.spool_file:
            self.spool_file.close()


class ImpressionTopic(NamedTuple):
    name: str
    partition_count: int
    label: str  # identifies the topic and its cluster, so that a spool is never sent to another topic of that name

    @classmethod
    async def describe(cls, settings: Settings) -> Self | None:
        name = Topics.from_settings(settings).impressions
        async with open_client(settings) as client:
            info = (await describe_topics(client, [name])).get(name)
        if info is None:
            return None
        # A broker without topic ids gives the same label in every cluster.
        label = f"{format_topic_label(name, info.topic_id_hash)}-{crc32(str(info.cluster_id).encode()):08x}"
        return cls(name, info.partition_count, label)

    async def send_batch(self, kafka_producer: AIOKafkaProducer, batch: _Batch) -> None:
        """Send `batch` to one partition, since its order does not matter, and then delete its spool file."""
        try:
            async with BufferedProducer(kafka_producer).run_in_background() as producer:
                partition = random.randrange(self.partition_count)
                producer.enqueue_records(self.name, partition, [(None, value, None) for value in batch.values])
            if batch.spool_file:
                batch.spool_file.delete()
        finally:
            batch.release_spool()


class ImpressionWriter:
    """It connects at its first record, with its own producer, so that a refused write does not stop the worker."""

    def __init__(self, settings: Settings, topic: ImpressionTopic) -> None:
        self._settings, self._topic = settings, topic
        self._open_batch = _Batch()
        self._has_records = asyncio.Event()
        self._is_spool_failing = False

    def write_record(self, value: bytes) -> None:
        """Spool `value` and queue it for Kafka. If the spool fails, it is still queued."""
        if self._open_batch.byte_count >= MAX_OPEN_BATCH_BYTES:
            self._close_batch().release_spool()
        batch = self._open_batch
        batch.values.append(value)
        batch.byte_count += len(value)
        self._has_records.set()
        try:
            batch.spool_file = batch.spool_file or SpoolFile.create(self._topic.label)
            batch.spool_file.append_record(value)
            self._is_spool_failing = False
        except OSError as error:
            if not self._is_spool_failing:
                log.error("Cannot spool impressions, so a crash loses the newest ones. Check TMPDIR: %s", error)
            self._is_spool_failing = True

    async def run(self) -> None:
        """Send batches until cancelled. A batch that fails is left in the spool for `recover_impressions`."""
        while True:
            await self._has_records.wait()
            try:
                async with open_producer(self._settings) as kafka_producer:
                    while await self._has_records.wait():
                        await asyncio.sleep(LINGER_SECONDS)
                        await self._topic.send_batch(kafka_producer, self._close_batch())
            except (OSError, NextpickError, KafkaError) as error:
                log.error("Cannot write to %s, so impressions stay in the spool: %s", self._topic.name, error)
                self._close_batch().release_spool()
                await asyncio.sleep(RECOVERY_INTERVAL_SECONDS)

    async def aclose(self) -> None:
        """Send what remains once `run` has been cancelled, including the batch that it was sending."""
        try:
            async with asyncio.timeout(CLOSE_TIMEOUT_SECONDS):
                if self._open_batch.values:
                    async with open_producer(self._settings) as kafka_producer:
                        await self._topic.send_batch(kafka_producer, self._close_batch())
                await recover_impressions(self._settings, self._topic)
        except (OSError, NextpickError, KafkaError) as error:
            log.warning("The newest impressions stay in the spool until the next start: %r", error)

    def _close_batch(self) -> _Batch:
        self._has_records.clear()
        batch, self._open_batch = self._open_batch, _Batch()
        return batch


async def recover_impressions(settings: Settings, topic: ImpressionTopic) -> None:
    """Send the spool files that no process is writing or sending. After a failure, they are left for the next call."""
    try:
        if not (paths := await run_in_thread(partial(list_unlocked_files, topic.label))):
            return
        async with open_producer(settings) as kafka_producer:
            for spool_file in filter(None, map(SpoolFile.try_lock, paths)):
                await topic.send_batch(kafka_producer, batch := _Batch(spool_file.read_records(), spool_file))
                log.info("Recovered %d impressions from the spool", len(batch.values))
    except (OSError, NextpickError, KafkaError) as error:
        log.warning("Could not send the spooled impressions to %s: %s", topic.name, error)


async def prune_spool_periodically(topic: ImpressionTopic) -> None:
    """This is a separate task from the recovery, which an unresponsive broker delays."""
    while True:
        try:
            await run_in_thread(partial(prune_spool, topic.name, topic.label))
        except OSError as error:
            log.error("Cannot prune the spool of %s: %s", topic.name, error)
        await asyncio.sleep(RECOVERY_INTERVAL_SECONDS)


async def recover_impressions_periodically(settings: Settings, topic: ImpressionTopic) -> None:
    while True:
        await recover_impressions(settings, topic)
        await asyncio.sleep(RECOVERY_INTERVAL_SECONDS)

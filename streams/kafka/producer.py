"""A producer that buffers records, and sends them in order and in batches with no linger time."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, Self

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import (
    BrokerResponseError,
    KafkaError,
    MessageSizeTooLargeError,
    RecordListTooLargeError,
    TopicAuthorizationFailedError,
)
from aiokafka.structs import RecordMetadata

from nextpick.errors import NextpickError
from nextpick.streams.kafka import aiokafka_compat
from nextpick.streams.kafka.aiokafka_compat import NO_COMPRESSION, ZSTD_COMPRESSION, build_batch
from nextpick.streams.kafka.connections import MAX_BATCH_BYTES

MAX_BUFFERED_RECORDS = 10_000
ACK_TIMEOUT_SECONDS = 60  # an idempotent producer retries indefinitely, and a worker must not wait that long
MAX_UNCOMPRESSED_BYTES = 16 << 20  # bounds the memory that consumers need for a record that is compressed to fit

_SIZE_ERRORS = MessageSizeTooLargeError, RecordListTooLargeError

# Key, value and headers. It is a plain tuple because the worker creates one for each event.
ProducerRecord = tuple[bytes | None, bytes | None, list[tuple[str, bytes]] | None]
# Takes a topic and a record that does not fit in it. Returns a smaller record, or None if there is none.
TruncateRecord = Callable[[str, ProducerRecord], ProducerRecord | None]


class BufferedProducer:
    """`enqueue_records` never awaits, so a state change and its output are atomic. `run` sends what is enqueued."""

    def __init__(self, producer: AIOKafkaProducer, truncate_record: TruncateRecord | None = None) -> None:
        self._producer, self._truncate_record = producer, truncate_record
        self._max_batch_bytes: dict[str, int] = {}  # by topic, for the topics that have rejected a batch
        self._buffers: defaultdict[TopicPartition, list[ProducerRecord]] = defaultdict(list)
        self._enqueued_counts: defaultdict[TopicPartition, int] = defaultdict(int)
        self._acknowledged_counts: defaultdict[TopicPartition, int] = defaultdict(int)
        self._has_records, self._batches_acknowledged = asyncio.Event(), asyncio.Event()
        self._current_topic = ""  # of the write in progress, for error messages
        # The latest range of offsets in each partition that this producer wrote with no other writer in between.
        self.written_offsets: dict[TopicPartition, range] = {}

    def enqueue_records(self, topic: str, partition: int, records: Sequence[ProducerRecord]) -> None:
        topic_partition = TopicPartition(topic, partition)
        self._buffers[topic_partition].extend(records)
        self._enqueued_counts[topic_partition] += len(records)
        self._has_records.set()

    async def flush(self) -> None:
        """Wait until Kafka has acknowledged every record that was enqueued before this call."""
        for topic_partition, enqueued_count in list(self._enqueued_counts.items()):
            while self._acknowledged_counts[topic_partition] < enqueued_count:
                await self._batches_acknowledged.wait()

    async def wait_for_capacity(self) -> None:
        while sum(map(len, self._buffers.values())) > MAX_BUFFERED_RECORDS:
            await self._batches_acknowledged.wait()

    @asynccontextmanager
    async def run_in_background(self) -> AsyncIterator[Self]:
        """Run concurrently with the block, and flush at its end. A failure to send interrupts the block."""
        try:
            async with asyncio.TaskGroup() as group:
                send_task = group.create_task(self.run())
                yield self
                await self.flush()
                send_task.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def run(self) -> None:
        """Send until cancelled. It raises at the first failure, so that no record is written after a gap."""
        while True:
            await self._has_records.wait()
            try:
                async with asyncio.timeout(ACK_TIMEOUT_SECONDS):
                    await self._send_batch_per_partition()
            except TimeoutError:
                raise NextpickError(
                    f"Kafka has not acknowledged a write to {self._current_topic} for {ACK_TIMEOUT_SECONDS} s."
                ) from None
            except TopicAuthorizationFailedError:
                raise
            except KafkaError as error:
                raise NextpickError(f"Kafka refused a write to {self._current_topic}: {error!r}") from None
            if not any(self._buffers.values()):
                self._has_records.clear()
            self._batches_acknowledged.set()
            self._batches_acknowledged.clear()

    async def _send_batch_per_partition(self) -> None:
        in_flight = []
        for partition, buffer in list(self._buffers.items()):
            if buffer:
                batch = build_batch(buffer, self._max_batch_bytes.get(partition.topic, MAX_BATCH_BYTES))
                records, batch_bytes = buffer[: batch.record_count()], batch.size()
                del buffer[: len(records)]
                self._current_topic = partition.topic
                delivery = None if batch_bytes > MAX_BATCH_BYTES else await self._submit_batch(partition, batch)
                in_flight.append((partition, records, batch_bytes, delivery))
        for partition, records, batch_bytes, delivery in in_flight:
            self._current_topic, record_count = partition.topic, len(records)
            offset = await self._wait_for_offset(partition, delivery, record_count, _SIZE_ERRORS) if delivery else None
            if offset is None and record_count > 1:
                self._max_batch_bytes[partition.topic] = batch_bytes // 2
                self._buffers[partition][:0] = records
                continue
            if offset is None:
                offset = await self._send_oversized_record(partition, records[0])
            previous_range = self.written_offsets.get(partition, range(offset, offset))
            start_offset = previous_range.start if previous_range.stop == offset else offset
            self.written_offsets[partition] = range(start_offset, offset + record_count)
            self._acknowledged_counts[partition] += record_count

    async def _send_oversized_record(self, partition: TopicPartition, record: ProducerRecord) -> int:
        """Compress `record`, or else truncate it, until the broker accepts it. Return its offset."""
        while True:
            # A broker without zstd rejects a compressed batch with an error that depends on the vendor.
            for codec, rejections in (NO_COMPRESSION, _SIZE_ERRORS), (ZSTD_COMPRESSION, (BrokerResponseError,)):
                if _fits_in_batch(record, codec):
                    delivery = await self._submit_batch(partition, build_batch([record], MAX_BATCH_BYTES, codec))
                    if (offset := await self._wait_for_offset(partition, delivery, 1, rejections)) is not None:
                        return offset
            if not self._truncate_record or (truncated := self._truncate_record(partition.topic, record)) is None:
                raise MessageSizeTooLargeError(
                    f"A batch of one record has {build_batch([record], MAX_BATCH_BYTES).size()} bytes. "
                    "Raise the topic's max.message.bytes."
                )
            record = truncated
            await asyncio.sleep(0)  # lets heartbeats run between two compressions

    async def _submit_batch(self, partition: TopicPartition, batch: Any) -> Awaitable[RecordMetadata]:
        # aiokafka tracks only topics that its first metadata lacked. Once it tracks any, it forgets the other leaders,
        # and a batch that is already queued for one of those would never be sent.
        self._producer.client.add_topic(partition.topic)
        return await self._producer.send_batch(batch, partition.topic, partition=partition.partition)

    async def _wait_for_offset(
        self,
        partition: TopicPartition,
        delivery: Awaitable[RecordMetadata],
        record_count: int,
        rejections: tuple[type[Exception], ...],
    ) -> int | None:
        """Return the first offset of a batch of `record_count` records, or None if it raises one of `rejections`."""
        try:
            return (await delivery).offset
        except rejections:
            aiokafka_compat.rewind_sequence_number(self._producer, partition, record_count)
            return None


def _fits_in_batch(record: ProducerRecord, codec: int) -> bool:
    """Return whether a batch of only `record`, compressed with `codec`, has at most MAX_BATCH_BYTES."""
    batch = build_batch([record], MAX_BATCH_BYTES, codec)
    return batch.size() <= MAX_UNCOMPRESSED_BYTES and aiokafka_compat.measure_compressed_size(batch) <= MAX_BATCH_BYTES

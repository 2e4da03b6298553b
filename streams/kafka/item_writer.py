"""Applies updates to the items topic, which holds whole records: it reads, merges, and writes what has changed."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from itertools import batched
from typing import Any

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError, TopicAuthorizationFailedError

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent
from nextpick.records.item_updates import TOMBSTONE, ItemChanges, ItemUpdates, RemovalLimitError
from nextpick.records.partial_items import PARTIAL_HEADER, compute_partial_header
from nextpick.streams.kafka.connections import BrokerUnavailableError, open_client, open_consumer, open_producer
from nextpick.streams.kafka.consumers import Offsets, fetch_until
from nextpick.streams.kafka.item_table import NO_ITEM, ItemTable
from nextpick.streams.kafka.producer import ACK_TIMEOUT_SECONDS, BufferedProducer, ProducerRecord
from nextpick.streams.kafka.topic_metadata import TopicInfo, describe_topics
from nextpick.streams.kafka.topics import Topics, compute_partition, ensure_partitions

BATCH_SIZE = 5000  # items between two reads of the topic
FETCH_WAIT_MS = 5  # the next request for end offsets waits behind an empty fetch


class ItemWriter:
    """Reads the whole topic on first use, and then only its new records. Calls run one at a time.

    Kafka has no conditional write, so a record that another process writes between the read and the write of a batch
    is overwritten. A call fails if Kafka makes no progress for `timeout_seconds`. A writer that `is_single_use`
    serves one call, which visits each key once, so it does not read its own records back.
    """

    def __init__(self, settings: Settings, timeout_seconds: float, *, is_single_use: bool = False) -> None:
        self._settings, self._timeout_seconds, self._is_single_use = settings, timeout_seconds, is_single_use
        self._topics, self._table, self._lock = Topics.from_settings(settings), ItemTable(), asyncio.Lock()
        self._connections = AsyncExitStack()
        self._client: Any = None
        self._consumer: Any = None
        self._producer: Any = None
        self._topic_infos: dict[str, TopicInfo] = {}
        self._positions: Offsets = {}
        self._written_offsets: Offsets = {}

    async def aclose(self) -> None:
        await self._disconnect()
        self._table.close()

    async def read_value(self, item_id: str) -> bytes | None:
        """Return the stored value of `item_id`: TOMBSTONE if it is withdrawn, and None if it has no record."""
        async with self._run_exclusively():
            await self._read_new_records()
            key = item_id.encode()
            return self._table.get_items([key]).get(key, NO_ITEM).value

    async def apply_updates(self, updates: ItemUpdates, rate: float | None = None) -> ItemChanges:
        """Apply `updates`, writing at most `rate` records per second, and return once Kafka has acknowledged them."""
        changes, start_time = ItemChanges(), time.monotonic()
        batch_size = max(1, int(min(BATCH_SIZE, rate / 10))) if rate else BATCH_SIZE
        async with self._run_exclusively():
            if updates.snapshot:
                await self._read_new_records()
                await self._add_withdrawals(updates)
            for keys in batched(updates.values_by_key, batch_size, strict=False):
                if rate:
                    written_count = changes.added + changes.updated + changes.withdrawn
                    await asyncio.sleep(start_time + written_count / rate - time.monotonic())
                # Reading before each batch keeps what other processes write during a long run.
                await self._read_new_records()
                await self._write_records(self._build_records(updates, keys, changes))
        return changes

    async def _add_withdrawals(self, updates: ItemUpdates) -> None:
        """Add a withdrawal of each listed item that the snapshot `updates` lacks, or raise `RemovalLimitError`."""
        listed_keys: set[bytes] = set()
        for keys in batched(self._table.iter_listed_keys(), BATCH_SIZE, strict=False):
            listed_keys.update(keys)
            await asyncio.sleep(0)
        removed_keys = listed_keys.difference(updates.values_by_key)
        updates.check_removal_count(len(removed_keys), len(listed_keys))
        updates.values_by_key |= {key: [TOMBSTONE] for key in removed_keys}

    def _build_records(
        self, updates: ItemUpdates, keys: Sequence[bytes], changes: ItemChanges
    ) -> dict[int, list[ProducerRecord]]:
        """Return the records to write for `keys` by partition, and count each key's outcome in `changes`."""
        records: defaultdict[int, list[ProducerRecord]] = defaultdict(list)
        partition_count = self._topic_infos[self._topics.items].partition_count
        stored_items = self._table.get_items(keys)
        for key in keys:
            stored = stored_items.get(key, NO_ITEM)
            try:
                value = updates.compute_value(key, stored.value)
                header = compute_partial_header(updates, key, stored.value, stored.partial_header)
            except BadEvent:
                value = None
            if value is None:
                changes.skipped_ids.append(key.decode())
                continue
            # The record goes to every partition that holds the key, so that compaction leaves no earlier version.
            partitions = [index for index, other in stored.contents_by_partition.items() if other != (value, header)]
            if value == stored.value and not partitions:
                changes.unchanged += 1
                continue
            if not partitions:  # The hash is computed in Python, and the topic usually has one partition.
                partitions = [compute_partition(key.decode(), partition_count) if partition_count > 1 else 0]
            for partition in partitions:
                records[partition].append((key, value or None, None if header is None else [(PARTIAL_HEADER, header)]))
            if value == TOMBSTONE:
                changes.withdrawn += 1
            elif stored.value:
                changes.updated += 1
            else:
                changes.added += 1
        return records

    async def _read_new_records(self) -> None:
        async with asyncio.timeout(self._timeout_seconds) as timeout:
            await self._assign_partitions()
            end_offsets = await self._consumer.end_offsets(list(self._positions))
            # Another producer's open transaction holds the end offset below this writer's own records.
            for partition, offset in self._written_offsets.items():
                end_offsets[partition] = max(end_offsets[partition], offset)
            if end_offsets == self._positions:
                return
            positions = dict(self._positions)
            self._consumer.resume(*positions)
            try:
                async with aclosing(fetch_until(self._consumer, positions, end_offsets)) as fetches:
                    async for records in fetches:
                        self._table.put_records(records, self._topics.withdrawn)
                        if positions != self._positions:
                            self._positions = dict(positions)
                            timeout.reschedule(asyncio.get_running_loop().time() + self._timeout_seconds)
            finally:
                self._consumer.pause(*positions)  # An idle writer then sends no requests.

    async def _assign_partitions(self) -> None:
        """Connect if necessary, and start again from the first offsets if a topic was recreated or has grown."""
        if not self._client:
            await ensure_partitions(self._settings, self._topics.items)
            self._client = await self._connections.enter_async_context(open_client(self._settings))
        topic_infos = await describe_topics(self._client, [self._topics.items, self._topics.withdrawn])
        if self._topics.items not in topic_infos:
            raise NextpickError(f"The topic {self._topics.items} has been deleted.")
        if not self._consumer:
            consumer = open_consumer(self._settings, fetch_max_wait_ms=FETCH_WAIT_MS)
            self._consumer = await self._connections.enter_async_context(consumer)
        partitions = [
            TopicPartition(topic, index) for topic, info in topic_infos.items() for index in range(info.partition_count)
        ]
        if self._consumer.assignment() != set(partitions):
            self._consumer.assign(partitions)
            self._consumer.pause(*partitions)
        if topic_infos != self._topic_infos:
            self._positions = await self._consumer.beginning_offsets(partitions)
            self._topic_infos, self._written_offsets = topic_infos, {}
            self._table.clear()

    async def _write_records(self, records_by_partition: dict[int, list[ProducerRecord]]) -> None:
        if not records_by_partition:
            return
        async with asyncio.timeout(self._timeout_seconds):
            if not self._producer:
                self._producer = await self._connections.enter_async_context(open_producer(self._settings))
            async with BufferedProducer(self._producer).run_in_background() as producer:
                for partition, records in records_by_partition.items():
                    producer.enqueue_records(self._topics.items, partition, records)
        for topic_partition, offsets in producer.written_offsets.items():
            self._written_offsets[topic_partition] = offsets.stop
            # A gap before `offsets` holds records of another producer, which must be read.
            if self._is_single_use and self._positions[topic_partition] == offsets.start:
                self._positions[topic_partition] = offsets.stop

    @asynccontextmanager
    async def _run_exclusively(self) -> AsyncIterator[None]:
        """Hold the lock, and convert a failure of Kafka to a `NextpickError`."""
        async with self._lock:
            try:
                yield
            except TimeoutError:
                raise BrokerUnavailableError(
                    f"Kafka at {self._settings.brokers} has not acknowledged a read or write of {self._topics.items} "
                    f"in {self._timeout_seconds:g} s. Some items may still be written; the call is safe to retry."
                ) from None
            except RemovalLimitError:
                raise
            except (KafkaError, NextpickError) as error:
                await self._disconnect()  # An idempotent producer is unusable after a rejected write.
                if isinstance(error, TopicAuthorizationFailedError):
                    raise NextpickError(
                        f"Updating items needs the ACLs Read and Write on {self._topics.items}, "
                        f"and Read on {self._topics.withdrawn}."
                    ) from None
                raise

    async def _disconnect(self) -> None:
        self._client = self._consumer = self._producer = None
        await self._connections.aclose()


async def send_item_updates(updates: ItemUpdates, settings: Settings, rate: float | None = None) -> ItemChanges:
    """Apply `updates` with a writer of their own."""
    timeout_seconds = settings.broker_timeout + ACK_TIMEOUT_SECONDS
    async with aclosing(ItemWriter(settings, timeout_seconds, is_single_use=True)) as writer:
        return await writer.apply_updates(updates, rate)

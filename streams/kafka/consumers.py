"""Reads topics outside any consumer group."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.streams.kafka.connections import BrokerUnavailableError, open_consumer
from nextpick.streams.kafka.topics import Topics, ensure_partitions, list_partitions

STALL_TIMEOUT_SECONDS = 60
FETCH_BATCH_SIZE = 2000
TAIL_STEP_RECORDS, TAIL_FETCH_BYTES = 1000, 256 << 10

Offsets = dict[TopicPartition, int]


class TailLimits(NamedTuple):
    """Reading a tail stops at the first of these limits."""

    record_count: int
    byte_count: int  # of the records' values
    seconds: float


@asynccontextmanager
async def open_recommendations(
    settings: Settings, from_start: bool, feed: str = DEFAULT_FEED
) -> AsyncIterator[AIOKafkaConsumer]:
    """Open a consumer of the recommendations of `feed`. Its position is fixed before the block begins."""
    partitions = await ensure_partitions(settings, Topics.from_settings(settings).get_feed_topic(feed))
    async with open_consumer(settings) as consumer:
        consumer.assign(partitions)
        start_offsets = await (consumer.beginning_offsets if from_start else consumer.end_offsets)(partitions)
        for partition, offset in start_offsets.items():
            consumer.seek(partition, offset)
        yield consumer


async def read_latest_records(settings: Settings, topic: str, max_count: int) -> AsyncIterator[ConsumerRecord]:
    """Yield the records at the last `max_count` offsets of each partition of `topic`."""
    if not (partitions := await list_partitions(settings, topic)):
        raise NextpickError(f"{settings.brokers} has no topic {topic}, or this user may not describe it.")
    async with open_consumer(settings) as consumer:
        consumer.assign(partitions)
        first_offsets = await consumer.beginning_offsets(partitions)
        end_offsets = await consumer.end_offsets(partitions)
        positions = {each: max(first_offsets[each], end_offsets[each] - max_count) for each in partitions}
        async for records in fetch_until(consumer, positions, end_offsets):
            for record in records:
                yield record


async def follow_topics(settings: Settings, topics: Sequence[str]) -> AsyncGenerator[tuple[list[ConsumerRecord], bool]]:
    """Yield each fetch from the start of `topics`, and whether their initial end offsets have been reached."""
    partitions = [partition for topic in topics for partition in await list_partitions(settings, topic)]
    if not partitions:
        yield [], True
        return
    async with open_consumer(settings) as consumer:
        consumer.assign(partitions)
        positions, end_offsets = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
        async for records in fetch_until(consumer, positions, end_offsets):
            yield records, False
        # `fetch_until` discards the later records of a partition that reaches its end before the others.
        for partition, offset in positions.items():
            consumer.seek(partition, offset)
        yield [], True
        while True:
            records_by_partition = await consumer.getmany(timeout_ms=1000, max_records=FETCH_BATCH_SIZE)
            yield [record for records in records_by_partition.values() for record in records], True


async def follow_tail(settings: Settings, topic: str, limits: TailLimits) -> AsyncGenerator[list[ConsumerRecord]]:
    """Yield the newest records of the first partition of `topic` as one list, and then each fetch of later ones."""
    partition = TopicPartition(topic, 0)
    options = {"max_poll_records": TAIL_STEP_RECORDS, "max_partition_fetch_bytes": TAIL_FETCH_BYTES}
    async with open_consumer(settings, **options) as consumer:
        consumer.assign([partition])
        end_offset = (await consumer.end_offsets([partition]))[partition]
        yield await _read_tail(consumer, partition, end_offset, limits)
        consumer.seek(partition, end_offset)
        while True:
            yield (await consumer.getmany(timeout_ms=1000)).get(partition, [])


async def _read_tail(
    consumer: AIOKafkaConsumer, partition: TopicPartition, end_offset: int, limits: TailLimits
) -> list[ConsumerRecord]:
    """Return the records before `end_offset`, oldest first. It reads backwards, since their sizes are unknown."""
    first_offset = max((await consumer.beginning_offsets([partition]))[partition], end_offset - limits.record_count)
    newest_first, byte_count, deadline = list[ConsumerRecord](), 0, time.monotonic() + limits.seconds
    for stop in range(end_offset, first_offset, -TAIL_STEP_RECORDS):
        fetches = fetch_until(consumer, {partition: max(first_offset, stop - TAIL_STEP_RECORDS)}, {partition: stop})
        for record in reversed([record async for records in fetches for record in records if record.offset < stop]):
            newest_first.append(record)
            if (byte_count := byte_count + len(record.value or b"")) >= limits.byte_count:
                return newest_first[::-1]
        if time.monotonic() > deadline:
            break
    return newest_first[::-1]


async def fetch_until(
    consumer: AIOKafkaConsumer, positions: Offsets, end_offsets: Offsets
) -> AsyncGenerator[list[ConsumerRecord]]:
    """Yield each fetch from `positions` to `end_offsets`, which the last fetch may pass.

    `positions` is updated in place, to the offsets that follow the records yielded so far.
    """
    for partition, offset in positions.items():
        consumer.seek(partition, offset)
    progress_time = time.monotonic()
    while unfinished := [partition for partition in end_offsets if positions[partition] < end_offsets[partition]]:
        # This drains all partitions, since records buffered for one would block the next fetch for the others.
        records_by_partition = await consumer.getmany(timeout_ms=200)
        for partition in unfinished:
            if (position := await consumer.position(partition)) > positions[partition]:
                positions[partition], progress_time = position, time.monotonic()
        if time.monotonic() - progress_time > STALL_TIMEOUT_SECONDS:
            topic, index = unfinished[0]
            raise BrokerUnavailableError(f"Kafka has sent no records of {topic}:{index} for {STALL_TIMEOUT_SECONDS} s.")
        yield [record for partition in unfinished for record in records_by_partition.get(partition, [])]
        await asyncio.sleep(0)

"""Sends events and metadata records in bulk, optionally at a fixed rate."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

import msgspec

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.codecs import EventEncoder
from nextpick.records.events import BadEvent
from nextpick.records.metadata import EntityType, Metadata, encode_metadata
from nextpick.streams.kafka.connections import open_producer
from nextpick.streams.kafka.producer import BufferedProducer, ProducerRecord
from nextpick.streams.kafka.topics import Topics, compute_partition, ensure_partitions
from nextpick.streams.kafka.undated import UNDATED_HEADER

if TYPE_CHECKING:
    import polars as pl

SEND_BATCH_SIZE = 2000
CONVERSION_BATCH_SIZE = 20_000  # rows of a frame that are Python objects at one time
PARTITION_CACHE_SIZE = 100_000  # keys

_UnpartitionedRecord = tuple[str, bytes | None, list[tuple[str, bytes]] | None]  # key, value, headers


def iter_event_records(events: pl.DataFrame) -> Iterator[dict[str, Any]]:
    """Iterate over the rows of `events` as the fields of event records, without those that are null."""
    return chain.from_iterable(map(_convert_rows, events.iter_slices(CONVERSION_BATCH_SIZE)))


async def send_events(events: Iterable[dict[str, Any]], settings: Settings, rate: float | None = None) -> int:
    """Send `events` at `rate` per second, or as fast as Kafka accepts them. Return their count once all are acked."""
    encode_event = EventEncoder(settings).encode_event
    records = ((*encode_event(event), None) for event in events)
    return await _send_records(records, Topics.from_settings(settings).events, settings, rate)


async def send_event_frames(frames: Iterable[pl.DataFrame], settings: Settings, rate: float | None = None) -> int:
    """Like `send_events`, for the validated events of a file. One without a timestamp gets `UNDATED_HEADER`."""
    encode_fields, undated_headers = EventEncoder(settings).encode_fields, [UNDATED_HEADER]
    records = chain.from_iterable(
        zip(
            frame["session_id"].fill_null(frame["user_id"]).to_list(),
            map(encode_fields, iter_event_records(frame)),
            [undated_headers if is_undated else None for is_undated in frame["timestamp"].is_null().to_list()],
            strict=True,
        )
        for whole_frame in frames
        for frame in whole_frame.iter_slices(CONVERSION_BATCH_SIZE)
    )
    return await _send_records(records, Topics.from_settings(settings).events, settings, rate)


async def send_metadata(
    entities: Iterable[Metadata], entity_type: EntityType, settings: Settings, rate: float | None = None
) -> int:
    """Send `entities` and return their count. None is sent unless all can be encoded."""
    records: list[_UnpartitionedRecord] = []
    for metadata in entities:
        entity_id = metadata[f"{entity_type}_id"]
        try:
            records.append((entity_id, encode_metadata(metadata), None))
        except BadEvent as error:
            raise NextpickError(f"Cannot send the {entity_type} {entity_id}: {error}.") from None
    return await _send_records(records, Topics.from_settings(settings).get_metadata_topic(entity_type), settings, rate)


def _convert_rows(events: pl.DataFrame) -> Iterator[dict[str, Any]]:
    columns = {column.name: column.to_list() for column in events.drop("arrived") if column.count()}
    if "context" in columns:
        columns["context"] = [(text and msgspec.json.decode(text)) or None for text in columns["context"]]
    rows = map(zip, repeat(list(columns)), zip(*columns.values(), strict=True), strict=False)
    if "context" in columns or any(events[name].has_nulls() for name in columns):
        return ({name: value for name, value in row if value is not None} for row in rows)
    return map(dict, rows)


async def _send_records(
    records: Iterable[_UnpartitionedRecord], topic: str, settings: Settings, rate: float | None
) -> int:
    partition_count = len(await ensure_partitions(settings, topic))
    get_partition = lru_cache(PARTITION_CACHE_SIZE)(lambda key: compute_partition(key, partition_count))
    remaining_records, sent_count = iter(records), 0
    async with open_producer(settings) as client, BufferedProducer(client).run_in_background() as producer:
        start_time = time.monotonic()
        while True:
            batch_size = SEND_BATCH_SIZE
            if rate:
                await asyncio.sleep(start_time + sent_count / rate - time.monotonic())
                batch_size = min(batch_size, max(1, int((time.monotonic() - start_time) * rate) + 1 - sent_count))
            batches: defaultdict[int, list[ProducerRecord]] = defaultdict(list)
            for key, value, headers in islice(remaining_records, batch_size):
                batches[get_partition(key)].append((key.encode(), value, headers))
                sent_count += 1
            if not batches:
                return sent_count
            for partition, batch in batches.items():
                producer.enqueue_records(topic, partition, batch)
            await producer.wait_for_capacity()

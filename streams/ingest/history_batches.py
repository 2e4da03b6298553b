"""Reads and decodes ranges of a topic for the history."""

import hashlib
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import aclosing
from importlib.metadata import version
from typing import NamedTuple

import msgspec
import polars as pl
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from msgspec.structs import astuple, replace

from nextpick.config.settings import Settings
from nextpick.data.event_files import EVENT_FRAME_SCHEMA
from nextpick.records.codecs import make_event_decoder
from nextpick.records.events import BadEvent, convert_record_time
from nextpick.records.mapping import EventMapping
from nextpick.storage.history_parts import SOURCE_SCHEMA
from nextpick.streams.kafka.consumers import Offsets, fetch_until
from nextpick.streams.kafka.undated import is_undated

MAX_BATCH_EVENTS = 500_000

type Row = tuple[object, ...]

_RECORD_SCHEMA = pl.Schema(
    {"partition": pl.String, "offset": pl.Int64, "is_unreadable": pl.Boolean, "is_ignored": pl.Boolean}
)


class DecodedBatch(NamedTuple):
    events: pl.DataFrame  # in the reader's `frame_schema` and `SOURCE_SCHEMA`
    records: pl.DataFrame  # in `_RECORD_SCHEMA`
    next_offsets: Offsets
    first_error: str  # of the first unreadable record


class BatchReader(ABC):
    topic: str
    frame_schema: pl.Schema  # ends with `arrived`
    decoder_id: str  # When it changes, the ranges with skipped records are read again.
    unreadable_advice: str  # ends the warning about unreadable records
    has_mapping = False
    max_row_count: int  # A batch ends with the fetch that reaches this.

    @abstractmethod
    def decode_rows(self, record: ConsumerRecord, arrival_time: float) -> tuple[list[Row], bool]:
        """Return the rows of `record` without `arrived`, and whether any was ignored. Raises `BadEvent`."""

    async def finish_fetch(self) -> None:
        """Complete any work that `decode_rows` has deferred."""
        return

    async def read_batch(
        self,
        consumer: AIOKafkaConsumer,
        partition_names: Mapping[TopicPartition, str],
        start_offsets: Offsets,
        end_offsets: Offsets,
        first_read_time: float | None = None,
    ) -> DecodedBatch:
        """Decode one batch from `start_offsets`. `first_read_time` is that of a range that is being read again."""
        positions, first_error = dict(start_offsets), ""
        event_rows: list[Row] = []
        record_rows: list[Row] = []
        name_by_index = {partition.partition: name for partition, name in partition_names.items()}
        end_by_index = {partition.partition: end for partition, end in end_offsets.items()}
        async with aclosing(fetch_until(consumer, positions, end_offsets)) as fetches:
            async for records in fetches:
                now = time.time()
                for record in records:
                    if record.offset >= end_by_index[record.partition]:
                        continue
                    arrival_time = convert_record_time(record.timestamp)
                    if not 0 <= arrival_time <= now:
                        # A second read must not date the record after an erasure that followed the first.
                        arrival_time = first_read_time or now
                    source = name_by_index[record.partition], record.offset
                    try:
                        rows, is_ignored = self.decode_rows(record, arrival_time)
                    except BadEvent as error:
                        first_error = first_error or str(error)
                        record_rows.append((*source, True, False))
                        continue
                    record_rows.append((*source, False, is_ignored))
                    event_rows += [(*row, arrival_time, *source, self.has_mapping) for row in rows]
                await self.finish_fetch()
                if max(len(event_rows), len(record_rows)) >= self.max_row_count:
                    break
        schema = pl.Schema({**self.frame_schema, **SOURCE_SCHEMA})
        return DecodedBatch(
            pl.DataFrame(event_rows, schema, orient="row").sort("arrived", maintain_order=True),
            pl.DataFrame(record_rows, _RECORD_SCHEMA, orient="row"),
            {partition: min(offset, end_offsets[partition]) for partition, offset in positions.items()},
            first_error,
        )


class EventReader(BatchReader):
    frame_schema = EVENT_FRAME_SCHEMA
    unreadable_advice = (
        "If the workers have another format or [mapping], run `nextpick train` with theirs before Kafka's retention "
        "deletes these records."
    )

    def __init__(self, settings: Settings) -> None:
        self.topic, self.max_row_count = settings.events_topic_name, MAX_BATCH_EVENTS
        self._ignored_types: list[str] = []
        self._decode_record = make_event_decoder(settings, self._ignored_types.append)
        self.has_mapping = settings.mapping != EventMapping()
        # The version is included, since a newer nextpick may read records that this one cannot.
        decoder_settings = settings.format, settings.mapping, settings.registry_url, version("nextpick")
        self.decoder_id = hashlib.sha256(msgspec.json.encode(decoder_settings, order="sorted")).hexdigest()[:16]

    def decode_rows(self, record: ConsumerRecord, arrival_time: float) -> tuple[list[Row], bool]:
        self._ignored_types.clear()
        events = self._decode_record(record.value, arrival_time, record.headers)
        rows = [astuple(replace(event, timestamp=None) if is_undated(record) else event) for event in events]
        return rows, bool(self._ignored_types)

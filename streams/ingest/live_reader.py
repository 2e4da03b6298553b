"""Reads the current catalogue and users' activity from Kafka and the history, for a process that is not a worker.

It writes nothing, and each call continues where the previous one ended. A source that is unavailable is logged.
"""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import polars as pl
from aiokafka import ConsumerRecord
from aiokafka.errors import KafkaError

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.metadata import decode_key
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.sessions.withheld_records import decode_entry_record
from nextpick.storage.history import History, retry_if_part_replaced
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.user_activity import ActivitySpool
from nextpick.streams.ingest.history_batches import EventReader
from nextpick.streams.ingest.history_source import check_prefix, resolve_topic_label
from nextpick.streams.ingest.metadata_topics import CatalogueApplier
from nextpick.streams.kafka.connections import open_client, open_consumer
from nextpick.streams.kafka.consumers import Offsets, fetch_until
from nextpick.streams.kafka.topic_metadata import describe_topics
from nextpick.streams.kafka.topics import Topics, list_partitions

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 5  # in addition to `broker_timeout`
FRAME_ROW_COUNT = 100_000

_ENTRY_SCHEMA = pl.Schema(
    {"user_id": pl.String, "item_id": pl.String, "reason": pl.String, "timestamp": pl.Float64, "arrived": pl.Float64}
)


class LiveReader:
    def __init__(self, store: ObjectStore, settings: Settings, catalogue: Catalogue, use_kafka: bool | None) -> None:
        """If `use_kafka` is None, Kafka is read only if the history has been copied from it."""
        self._history, self._settings, self._topics = History(store), settings, Topics.from_settings(settings)
        self._applier, self._use_kafka = CatalogueApplier(settings, catalogue), use_kafka
        self._read_part_names: set[str] = set()
        self._positions: dict[str, Offsets] = {}  # by the consumer of a topic's records
        self.kafka_error: str | None = None  # why the last read from Kafka failed

    @property
    def reads_kafka(self) -> bool:
        return bool(self._history.state.offsets) if self._use_kafka is None else self._use_kafka

    def read_catalogue(self, include_users: bool) -> None:
        """Apply the new records of the items topic, and with `include_users` those of the users topic."""
        self._history.refresh()
        self._run_kafka_read(lambda: self._read_catalogue(include_users))

    def read_activity(self, spool: ActivitySpool, start_time: float = 0) -> None:
        """Add the new events and withholding entries to `spool`. History parts before `start_time` are skipped."""
        self._history.refresh()
        self._read_history(spool, start_time)
        if not self.kafka_error:
            self._run_kafka_read(lambda: self._read_events(spool))
        if not self.kafka_error:
            self._run_kafka_read(lambda: self._read_entries(spool))

    def read_user_ids(self, spool: ActivitySpool) -> None:
        """Add a row to `spool` for each user in the users topic."""
        if not self.kafka_error:
            self._run_kafka_read(lambda: self._read_user_ids(spool))

    def _run_kafka_read(self, read: Callable[[], Coroutine[Any, Any, None]]) -> None:
        if not self.reads_kafka:
            return
        previous_error, self.kafka_error = self.kafka_error, None
        try:
            with ThreadPoolExecutor(1) as executor:  # The caller's thread may have a running loop, as in a notebook.
                executor.submit(asyncio.run, read()).result()
        except (NextpickError, KafkaError, TimeoutError) as error:
            self.kafka_error = str(error) or f"{self._settings.brokers} did not respond in time."
            if self.kafka_error != previous_error:
                log.warning(
                    "Could not read Kafka, so lists may include items that have sold out since the release was "
                    "trained, or were bought or disliked after the history's last event. %s",
                    self.kafka_error,
                )

    @retry_if_part_replaced
    def _read_history(self, spool: ActivitySpool, start_time: float) -> None:
        for part in list(self._history.state.parts.values()):
            if part.name not in self._read_part_names and part.end_time > start_time:
                spool.add_frame(self._history.read_part(part))
                self._read_part_names.add(part.name)

    async def _read_catalogue(self, include_users: bool) -> None:
        settings, topics = self._settings, self._topics
        async with asyncio.timeout(settings.broker_timeout + CONNECT_TIMEOUT_SECONDS):
            if not (await list_partitions(settings, topics.items) or await list_partitions(settings, topics.events)):
                raise NextpickError(f"{settings.brokers} has neither {topics.items} nor {topics.events}. Check prefix.")
        try:
            check_prefix(self._history.state, topics.events, settings)
        except NextpickError:
            raise NextpickError(f"The store belongs to another prefix than {settings.prefix}.") from None
        for topic in topics.items, topics.withdrawn, *([topics.users] if include_users else []):
            async for records in self._fetch_records(topic, self._positions.setdefault(topic, {})):
                self._applier.apply_records(records)  # The workers report the invalid ones.

    async def _read_events(self, spool: ActivitySpool) -> None:
        """Read the events that the history does not have yet."""
        settings, state, reader = self._settings, self._history.state, EventReader(self._settings)
        async with open_client(settings) as client:
            info = (await describe_topics(client, [reader.topic])).get(reader.topic)
        if not info:
            return
        partitions, reader.max_row_count = await list_partitions(settings, reader.topic), FRAME_ROW_COUNT
        async with open_consumer(settings) as consumer:
            consumer.assign(partitions)
            first_offsets, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
            label = resolve_topic_label(state, reader.topic, info.topic_id_hash, [ends[each] for each in partitions])
            names = {partition: f"{label}:{partition.partition}" for partition in partitions}
            positions = self._positions.setdefault(label, {})
            for partition, name in names.items():
                position = max(first_offsets[partition], state.offsets.get(name, 0), positions.get(partition, 0))
                positions[partition] = min(position, ends[partition])
            while positions != ends:
                batch = await reader.read_batch(consumer, names, positions, ends)
                spool.add_frame(batch.events)
                positions.update(batch.next_offsets)

    async def _read_entries(self, spool: ActivitySpool) -> None:
        """Read the withheld topic, which outlives the events topic. A tombstone only repeats an erasure or expiry."""
        topic, rows = self._topics.withheld, []
        async for records in self._fetch_records(topic, self._positions.setdefault(topic, {})):
            entries = filter(None, (decode_entry_record(each.key, each.value) for each in records if each.value))
            rows += [(each.user_id, each.item_id, each.reason, each.timestamp, arrived) for each, arrived in entries]
            if len(rows) >= FRAME_ROW_COUNT:
                spool.add_frame(pl.DataFrame(rows, _ENTRY_SCHEMA, orient="row"))
                rows = []
        spool.add_frame(pl.DataFrame(rows, _ENTRY_SCHEMA, orient="row"))

    async def _read_user_ids(self, spool: ActivitySpool) -> None:
        frames = [pl.DataFrame(schema={"user_id": pl.String, "exists": pl.Boolean})]
        async for records in self._fetch_records(self._topics.users, {}):
            rows = [(decode_key(record.key) or None, bool(record.value)) for record in records]
            frames.append(pl.DataFrame(rows, frames[0].schema, orient="row"))
        spool.add_frame(pl.concat(frames).unique("user_id", keep="last").filter("exists").drop_nulls())

    async def _fetch_records(self, topic: str, positions: Offsets) -> AsyncIterator[list[ConsumerRecord]]:
        """Yield the records of `topic` from `positions` to its end, and advance `positions`."""
        if not (partitions := await list_partitions(self._settings, topic)):
            return
        async with open_consumer(self._settings) as consumer:
            consumer.assign(partitions)
            first_offsets, ends = await consumer.beginning_offsets(partitions), await consumer.end_offsets(partitions)
            for partition, first_offset in first_offsets.items():
                if not first_offset <= positions.get(partition, -1) <= ends[partition]:
                    positions[partition] = first_offset
            async for records in fetch_until(consumer, positions, ends):
                yield records

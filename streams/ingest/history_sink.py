"""Copies accepted events from Kafka to the history, each exactly once.

The history records which settings decoded each range of offsets. When the settings change, the ranges with skipped
records are read again, so a run with the wrong format or mapping neither blocks the copy nor discards those records.
"""

import logging
import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import polars as pl
from aiokafka import AIOKafkaClient, AIOKafkaConsumer, TopicPartition
from msgspec.structs import replace

from nextpick.config.settings import Settings
from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.storage.history import History, PartReplacedError
from nextpick.storage.history_log import CopiedRange, HistoryEntry
from nextpick.streams.ingest.history_batches import BatchReader, EventReader
from nextpick.streams.ingest.history_source import check_prefix, resolve_topic_label
from nextpick.streams.kafka.connections import open_client, open_consumer
from nextpick.streams.kafka.consumers import Offsets
from nextpick.streams.kafka.topic_metadata import TopicInfo, describe_topics, format_topic_label
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)


async def copy_to_history(history: History, settings: Settings, *, reread_ignored: bool = True) -> int:
    """Copy up to the topic's current end offsets, and return the event count. The history's log stores the offsets.

    With `reread_ignored` False, ranges in which an earlier mapping ignored records are not read again.
    """
    return await copy_topic(history, EventReader(settings), settings, reread_ignored)


async def copy_topic(history: History, reader: BatchReader, settings: Settings, reread_ignored: bool = True) -> int:
    """Like `copy_to_history`, for the topic of any `reader`."""
    async with open_client(settings) as client, open_consumer(settings) as consumer:
        sink = _HistorySink(history, reader, settings, client, consumer, reread_ignored)
        while await sink.copy_next_batch():
            pass
    return sink.event_count


class _TopicSnapshot(NamedTuple):
    """The topic at the start of a batch."""

    info: TopicInfo
    partition_names: dict[TopicPartition, str]  # as the history stores them
    first_offsets: Offsets
    end_offsets: Offsets


class _HistorySink:
    def __init__(
        self,
        history: History,
        reader: BatchReader,
        settings: Settings,
        client: AIOKafkaClient,
        consumer: AIOKafkaConsumer,
        reread_ignored: bool,
    ) -> None:
        self._history, self._settings, self._client, self._consumer = history, settings, client, consumer
        self._topic, self._reader = reader.topic, reader
        self._reread_ignored = reread_ignored
        self.event_count = 0

    async def copy_next_batch(self) -> bool:
        """Commit one batch, unless another writer commits first. Return False if nothing is left to copy."""
        if not (info := await self._describe_topic()):
            return False
        partitions = [TopicPartition(self._topic, index) for index in range(info.partition_count)]
        self._consumer.assign(partitions)
        await run_in_thread(self._history.refresh)
        check_prefix(state := self._history.state, self._topic, self._settings)
        # The offsets are fetched after the refresh, so that those of another trainer cannot exceed `end_offsets`.
        first_offsets = await self._consumer.beginning_offsets(partitions)
        end_offsets = await self._consumer.end_offsets(partitions)
        label = resolve_topic_label(state, self._topic, info.topic_id_hash, [end_offsets[key] for key in partitions])
        names = {partition: f"{label}:{partition.partition}" for partition in partitions}
        topic = _TopicSnapshot(info, names, first_offsets, end_offsets)
        entry = HistoryEntry(prefix=state.prefix or self._settings.prefix)
        if (reported_label := format_topic_label(self._topic, info.topic_id_hash)) != label:
            entry.topic_aliases = {reported_label: label}
        saved_offsets = {partition: state.offsets.get(name, 0) for partition, name in names.items()}
        for partition, name in names.items():
            for copied in filter(self._needs_rereading, state.copied_ranges.get(name, ())):
                if saved_offsets[partition] <= end_offsets[partition]:
                    await self._reread_range(topic, entry, partition, copied)
                    return True
        return saved_offsets != end_offsets and await self._copy_new_records(topic, entry, saved_offsets)

    async def _copy_new_records(self, topic: _TopicSnapshot, entry: HistoryEntry, saved_offsets: Offsets) -> bool:
        """Commit the batch that follows `saved_offsets`. Return False if it reaches `topic.end_offsets`."""
        state, start_offsets = self._history.state, {}
        for partition, name in topic.partition_names.items():
            saved_offset, first_offset = saved_offsets[partition], topic.first_offsets[partition]
            entry.lost_count += max(0, first_offset - saved_offset)
            if is_truncated := saved_offset > topic.end_offsets[partition]:
                log.warning("%s is shorter than it was; copying from its start, which may repeat events", name)
            start_offsets[partition] = first_offset if is_truncated else max(first_offset, saved_offset)
            entry.copied_ranges[name] = [] if is_truncated else state.copied_ranges.get(name, [])
        batch = await self._reader.read_batch(self._consumer, topic.partition_names, start_offsets, topic.end_offsets)
        for partition, name in topic.partition_names.items():
            records = batch.records.filter(partition=name)
            copied = CopiedRange(
                start=start_offsets[partition],
                end=batch.next_offsets[partition],
                decoder_id=self._reader.decoder_id,
                first_entry=state.entry_number + 1,
                first_read_time=time.time(),
                unreadable_count=int(records["is_unreadable"].sum()),
                ignored_count=int(records["is_ignored"].sum()),
                has_unmapped_events=not self._reader.has_mapping,
            )
            entry.offsets[name] = copied.end
            entry.copied_ranges[name] = _merge_ranges([*entry.copied_ranges[name], copied])
        if not await self._commit_batch(topic, entry, batch.events):
            return True
        self._log_skipped_records(batch.records, batch.first_error)
        return batch.next_offsets != topic.end_offsets

    def _needs_rereading(self, copied: CopiedRange) -> bool:
        if copied.decoder_id == self._reader.decoder_id:
            return False
        if copied.ignored_count:
            return self._reread_ignored
        return bool(copied.unreadable_count) or (copied.has_unmapped_events and self._reader.has_mapping)

    async def _reread_range(
        self, topic: _TopicSnapshot, entry: HistoryEntry, partition: TopicPartition, copied: CopiedRange
    ) -> None:
        """Decode the first batch of `copied` with the current settings, and commit the events that are missing."""
        name, has_mapping = topic.partition_names[partition], self._reader.has_mapping
        start = min(max(copied.start, topic.first_offsets[partition]), copied.end)
        self._consumer.assign([partition])
        batch = await self._reader.read_batch(
            self._consumer, {partition: name}, {partition: start}, {partition: copied.end}, copied.first_read_time
        )
        reread = replace(copied, start=start, end=batch.next_offsets[partition], decoder_id=self._reader.decoder_id)
        try:
            stored = await run_in_thread(partial(self._history.read_copied_events, name, reread))
        except PartReplacedError:
            return
        # An event that was decoded without the mapping may lack its user or its time, or have a type to ignore.
        readable_offsets = batch.records.filter(~pl.col("is_unreadable"))["offset"].implode()
        is_superseded = ~pl.col("mapped") & pl.col("offset").is_in(readable_offsets) & has_mapping
        retained = stored.filter(~is_superseded)
        is_unexpired = time.time() - self._settings.retention <= EFFECTIVE_TIME
        events = _select_missing_events(batch.events, retained).filter(is_unexpired)

        has_no_events = ~pl.col("offset").is_in(stored["offset"].implode())
        records = batch.records.with_columns(pl.col("is_unreadable") & has_no_events)
        reread = replace(
            reread,
            unreadable_count=int(records["is_unreadable"].sum()),
            ignored_count=int(records["is_ignored"].sum()),
            has_unmapped_events=not (has_mapping and retained["mapped"].all()),
        )
        # A range stores only totals, so the remainder gets the count that this batch does not account for.
        unreadable_count = max(0, copied.unreadable_count - records.filter(has_no_events).height)
        remainder = replace(copied, start=reread.end, unreadable_count=unreadable_count)
        if reread.end == copied.end:
            entry.lost_count = unreadable_count  # Kafka has deleted these records.
        ranges = self._history.state.copied_ranges[name]
        index = ranges.index(copied)
        entry.copied_ranges = {name: _merge_ranges([*ranges[:index], reread, remainder, *ranges[index + 1 :]])}
        if await self._commit_batch(topic, entry, events, stored.filter(is_superseded)):
            log.info("Read %d records of %s again with other settings: %d events", records.height, name, events.height)
            self._log_skipped_records(records, batch.first_error)

    async def _commit_batch(
        self, topic: _TopicSnapshot, entry: HistoryEntry, events: pl.DataFrame, superseded: pl.DataFrame | None = None
    ) -> bool:
        if await self._describe_topic() != topic.info:
            return False  # The topic may have been recreated during the batch.
        if not await run_in_thread(partial(self._history.commit_events, events, entry, superseded)):
            return False
        self.event_count += events.height
        if entry.lost_count:
            log.error("Kafka deleted %d records of %s before they reached the history", entry.lost_count, self._topic)
        return True

    async def _describe_topic(self) -> TopicInfo | None:
        return (await describe_topics(self._client, [self._topic])).get(self._topic)

    def _log_skipped_records(self, records: pl.DataFrame, first_error: str) -> None:
        if unreadable_count := records["is_unreadable"].sum():
            log.warning(
                "Skipped %d unreadable records of %d in %s, the first because: %s. %s",
                *(unreadable_count, records.height, self._topic, first_error, self._reader.unreadable_advice),
            )
        if ignored_count := records["is_ignored"].sum():
            log.info("Skipped %d records of %s with event types that [mapping] ignores", ignored_count, self._topic)


def _select_missing_events(decoded: pl.DataFrame, stored: pl.DataFrame) -> pl.DataFrame:
    """Return the `decoded` events of one partition that are not in `stored`.

    A record of which only some items were ignored gets the others. One whose stored items are not among the decoded
    ones was read from other fields, and would otherwise count twice.
    """
    conflicting = stored.join(decoded, ["offset", "item_id"], "anti")
    missing = decoded.join(stored, ["offset", "item_id"], "anti", maintain_order="left")
    return missing.join(conflicting, "offset", "anti", maintain_order="left")


def _merge_ranges(ranges: Iterable[CopiedRange]) -> list[CopiedRange]:
    """Drop empty ranges and merge consecutive ones with one `decoder_id`, which keeps a partition's list short."""
    merged: list[CopiedRange] = []
    for copied in ranges:
        if copied.start == copied.end:
            continue
        if merged and merged[-1].decoder_id == copied.decoder_id:
            previous = merged.pop()
            copied = replace(
                previous,
                end=copied.end,
                unreadable_count=previous.unreadable_count + copied.unreadable_count,
                ignored_count=previous.ignored_count + copied.ignored_count,
                has_unmapped_events=previous.has_unmapped_events or copied.has_unmapped_events,
            )
        merged.append(copied)
    return merged

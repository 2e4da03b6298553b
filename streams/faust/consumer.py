"""A Faust consumer that delivers one whole fetch at a time, and commits only what a checkpoint has made durable.

Faust still manages the group, the assignment, the agent and the recovery of the table.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError
from faust.types import TP

from nextpick.streams.faust.faust_compat import BaseConsumer
from nextpick.streams.faust.fetch import Fetch
from nextpick.streams.kafka import aiokafka_compat
from nextpick.streams.kafka.consumers import Offsets
from nextpick.streams.worker.batch_sizer import MAX_FETCH_RECORDS, RecordBatch
from nextpick.streams.worker.input_order import PartitionMerger
from nextpick.streams.worker.offsets import OffsetTracker, TopicIdHashes

FETCH_WAIT_SECONDS = 0.1  # also the longest time that a pending fetch can delay a rebalance or a seek
FETCH_TIMEOUT_SECONDS = 1  # during a rebalance, a fetch would otherwise wait for the assignment


class ConsumerCallbacks(NamedTuple):
    fetch_topic_id_hashes: Callable[[], Awaitable[TopicIdHashes]]
    # Called when recovery is complete, before the first event. The argument is None if no partition is assigned.
    on_partitions_ready: Callable[[OffsetTracker | None], None]
    # Called before each commit. Returns the offsets that may be committed.
    write_checkpoint: Callable[[], Awaitable[Offsets]]
    # Called with the number of records that Kafka deleted from a partition before they were read.
    on_records_lost: Callable[[TopicPartition, int], None]


class ConsumerState(Enum):
    PAUSED = auto()  # starting, rebalancing, recovering or stopping: no input records are delivered
    FETCHING = auto()  # every delivered record has been processed, so the input positions may be committed
    DELIVERING = auto()  # the input positions are past records that may not have been processed


class FetchConsumer(BaseConsumer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.input_state = ConsumerState.PAUSED
        self.input_pause_time = time.monotonic()
        self.offset_tracker: OffsetTracker | None = None
        self._claimed_rebalance_count = 0  # the app's `rebalancing_count` when `offset_tracker` was created
        self._checkpoint_lock = asyncio.Lock()
        self.partition_merger = PartitionMerger()
        # The end of each forwarded partition at the claim, and those that have not been delivered up to it.
        self._forwarded_end_offsets: Offsets = {}
        self._undrained_partitions: set[TopicPartition] = set()
        self._current_fetch: Fetch | None = None
        self._reported_changelog_positions: Offsets = {}

    @property
    def is_consuming_inputs(self) -> bool:
        return self.input_state is not ConsumerState.PAUSED

    def configure_kafka_consumer(self, kafka_consumer: AIOKafkaConsumer) -> None:
        aiokafka_compat.configure_group_consumer(kafka_consumer, FETCH_WAIT_SECONDS, self._request_topic_check)

    def pause_partitions(self, partitions: Iterable[TP]) -> None:
        """Pause in aiokafka too. Faust's own pause keeps fetching, and those records delay other partitions."""
        super().pause_partitions(partitions)
        self.kafka_consumer.pause(*self._select_assigned(partitions))

    def resume_partitions(self, partitions: Iterable[TP]) -> None:
        """Resume only the changelog in aiokafka. The input topics wait for `resume_inputs`."""
        super().resume_partitions(partitions)
        self.kafka_consumer.resume(*filter(self.is_changelog_partition, self._select_assigned(partitions)))

    async def perform_seek(self) -> None:
        """Claim the recovered partitions and read their committed offsets. The seek itself is in `resume_inputs`."""
        consumer, rebalance_count = self.kafka_consumer, self.app.rebalancing_count
        fetch_hashes = self.app.consumer_callbacks.fetch_topic_id_hashes
        inputs = [partition for partition in consumer.assignment() if not self.is_changelog_partition(partition)]
        send_commit = partial(aiokafka_compat.commit_as_member, consumer, aiokafka_compat.get_group_member(consumer))
        committed = dict.fromkeys(inputs) | await aiokafka_compat.fetch_committed_offsets(consumer, inputs)
        tracker = OffsetTracker(consumer, fetch_hashes, await fetch_hashes(), committed, send_commit)
        end_offsets = await consumer.end_offsets([tp for tp in inputs if tp.topic == self.app.forwarded_topic])
        # A heartbeat proves that this worker was still a member after `tracker.claim_time`. So any successor's claim
        # time is later, however long this worker was suspended.
        is_confirmed = False
        while rebalance_count == self.app.rebalancing_count and not aiokafka_compat.is_rejoin_needed(consumer):
            if is_confirmed:
                self.offset_tracker, self._claimed_rebalance_count = tracker, rebalance_count
                self._forwarded_end_offsets = end_offsets
                return
            is_confirmed = await aiokafka_compat.send_heartbeat(consumer)

    def resume_inputs(self) -> None:
        """Seek and resume with no await, after Faust has cleared its queues, so that it cannot discard a fetch."""
        consumer = self.kafka_consumer
        if not consumer.assignment():
            self.offset_tracker = None
        elif self._claimed_rebalance_count != self.app.rebalancing_count:
            return
        self.partition_merger, self._undrained_partitions = PartitionMerger(), set()
        for topic_partition, offset in self.offset_tracker.start_offsets.items() if self.offset_tracker else ():
            if offset is None:
                aiokafka_compat.request_earliest_offset(consumer, topic_partition)
            else:
                consumer.seek(topic_partition, offset)
            consumer.resume(topic_partition)
            if (offset or 0) < self._forwarded_end_offsets.get(topic_partition, 0):
                self._undrained_partitions.add(topic_partition)
        aiokafka_compat.set_auto_offset_reset(consumer, "none")  # so that deleted records are counted
        if self.input_state is ConsumerState.PAUSED:
            self.input_state = ConsumerState.FETCHING
        self.app.consumer_callbacks.on_partitions_ready(self.offset_tracker)

    def pause_inputs(self) -> None:
        """Stop delivering input records, including the rest of the current fetch."""
        if self.is_consuming_inputs:
            aiokafka_compat.set_auto_offset_reset(self.kafka_consumer, "earliest")
            self.input_state, self.input_pause_time = ConsumerState.PAUSED, time.monotonic()
        self.partition_merger = PartitionMerger()
        self._reported_changelog_positions.clear()
        if self._current_fetch:
            self._current_fetch.mark_done()

    def rejoin_group(self) -> None:
        """Deliver no input records until the next assignment has been recovered."""
        self.pause_inputs()
        self._claimed_rebalance_count = -1
        aiokafka_compat.request_rejoin(self.kafka_consumer)

    def check_group_errors(self) -> None:
        if self.has_kafka_consumer:
            aiokafka_compat.raise_group_error(self.kafka_consumer)

    def get_input_positions(self) -> Offsets:
        """Return each input partition's next offset to deliver. It is past transaction markers and deleted records."""
        if not (self.is_consuming_inputs and self.offset_tracker):
            return {}
        partitions = self._select_assigned(self.offset_tracker.start_offsets)
        positions = {tp: aiokafka_compat.get_fetch_position(self.kafka_consumer, tp) for tp in partitions}
        positions |= self.partition_merger.get_buffered_offsets()
        return {partition: position for partition, position in positions.items() if position is not None}

    async def commit(self, *args: Any, **kwargs: Any) -> bool:
        """Checkpoint and then commit. Faust calls this on its timer, when partitions are revoked and when it stops."""
        async with self._checkpoint_lock:
            # After a failure the state may be partly updated, and only recovery can repair it.
            if (tracker := self.offset_tracker) and not self.app.failure:
                # Read the positions before the checkpoint, which then covers every record below them.
                positions = self.get_input_positions() if self.input_state is ConsumerState.FETCHING else {}
                await tracker.commit_offsets(await self.app.consumer_callbacks.write_checkpoint() | positions)
            return True

    async def run_fetch_loop(self, should_stop: Callable[[], bool]) -> None:
        consumer = self.kafka_consumer
        # Faust stops this loop by cancelling it, and during a rebalance would treat the cancellation as a crash.
        with aiokafka_compat.open_fetch_context(consumer), suppress(asyncio.CancelledError):
            while not should_stop():
                self.check_group_errors()
                records: RecordBatch = {}
                out_of_range_offsets = {}
                try:
                    async with asyncio.timeout(FETCH_TIMEOUT_SECONDS):
                        records = await self._fetch_records()
                except TimeoutError:
                    continue
                except OffsetOutOfRangeError as error:
                    out_of_range_offsets = error.args[0]
                # No await may precede this change of state, or a commit could include the records just fetched.
                if self.is_consuming_inputs and self.offset_tracker:
                    self.input_state = ConsumerState.DELIVERING
                    await self._deliver_inputs(self.offset_tracker, records, out_of_range_offsets)
                    if self.input_state is ConsumerState.DELIVERING:
                        self.input_state = ConsumerState.FETCHING
                elif self.flow_active and self.app.in_recovery:
                    await self._deliver_changelog(records)

    async def _fetch_records(self) -> RecordBatch:
        consumer, full_partitions = self.kafka_consumer, self.partition_merger.find_full_partitions()
        partitions = consumer.assignment() - full_partitions if full_partitions else set()
        has_ready_records = self.partition_merger.may_have_ready_records and not self._undrained_partitions
        wait_seconds = 0 if has_ready_records else FETCH_WAIT_SECONDS
        return await aiokafka_compat.fetch_records(consumer, wait_seconds, MAX_FETCH_RECORDS, partitions)

    async def _deliver_inputs(self, tracker: OffsetTracker, records: RecordBatch, out_of_range: Offsets) -> None:
        consumer = self.kafka_consumer
        has_same_topics = await tracker.check_topic_ids()
        earliest = await consumer.beginning_offsets(list(out_of_range)) if has_same_topics and out_of_range else {}
        if not self.is_consuming_inputs or tracker is not self.offset_tracker:
            return  # a rebalance began during the awaits
        if not has_same_topics:
            self.rejoin_group()
            return
        for topic_partition, offset in earliest.items():
            consumer.seek(topic_partition, offset)
            self.app.consumer_callbacks.on_records_lost(topic_partition, offset - out_of_range[topic_partition])
        if inputs := self._merge_inputs(self._select_assigned(tracker.start_offsets), records):
            await self._deliver_fetch(next(iter(inputs)), 0, inputs)

    def _merge_inputs(self, partitions: list[TopicPartition], records: RecordBatch) -> RecordBatch:
        """Return the records to deliver. A forwarded one never waits: its record time is not that of its events."""
        event_partitions = [partition for partition in partitions if partition.topic != self.app.forwarded_topic]
        forwarded = {tp: records[tp] for tp in partitions if tp in records and tp.topic == self.app.forwarded_topic}
        self.partition_merger.add_records({tp: records[tp] for tp in event_partitions if tp in records})
        if self._undrained_partitions:
            # Events go directly to the partitions of this worker. If they overtook those that their source's
            # previous owner forwarded, the latter would be skipped as replays.
            self._undrained_partitions = set(filter(self._is_undrained, self._undrained_partitions))
            return forwarded
        lagging = [tp for tp in event_partitions if aiokafka_compat.has_unfetched_records(self.kafka_consumer, tp)]
        return {**self.partition_merger.pop_ready_records(lagging, MAX_FETCH_RECORDS), **forwarded}

    def _is_undrained(self, partition: TopicPartition) -> bool:
        position = aiokafka_compat.get_fetch_position(self.kafka_consumer, partition)
        return position is None or position < self._forwarded_end_offsets[partition]

    async def _deliver_changelog(self, records: RecordBatch) -> None:
        """Report fetch positions, not record offsets: compaction may have removed the tail that Faust waits for."""
        rebalance_count, reported_positions = self.app.rebalancing_count, self._reported_changelog_positions
        for partition in self._select_assigned(self.list_active_changelog_partitions()):
            position = aiokafka_compat.get_fetch_position(self.kafka_consumer, partition)
            if position is not None and (partition in records or reported_positions.get(partition) != position):
                reported_positions[partition] = position
                if position - 1 > self.app.tables.recovery.active_offsets[partition]:
                    await self._deliver_fetch(partition, position - 1, {partition: records.get(partition, [])})
            if rebalance_count != self.app.rebalancing_count:
                return

    async def _deliver_fetch(self, topic_partition: TopicPartition, offset: int, records: RecordBatch) -> None:
        fetch = self._current_fetch = Fetch(records)
        await self.send_message(topic_partition, offset, fetch)
        await fetch.wait_until_done()

    def _request_topic_check(self) -> None:
        if self.offset_tracker:
            self.offset_tracker.request_topic_check()

    def _select_assigned(self, partitions: Iterable[TP]) -> list[TopicPartition]:
        assigned = self.kafka_consumer.assignment()
        return [TopicPartition(*partition) for partition in partitions if partition in assigned]

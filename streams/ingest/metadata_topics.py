"""Reads the compacted topics of item and user metadata: once for training, or continuously for a worker."""

import asyncio
import gc
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing, suppress
from itertools import batched, groupby
from operator import attrgetter
from typing import NamedTuple

from aiokafka import ConsumerRecord, TopicPartition

from nextpick.config.settings import Settings
from nextpick.records.events import MAX_ID_LENGTH, BadEvent
from nextpick.records.item_groups import get_group_id
from nextpick.records.metadata import (
    Metadata,
    SideFeatures,
    decode_key,
    encode_metadata,
    parse_item_records,
    parse_metadata_record,
    read_friend_ids,
    remove_friends,
)
from nextpick.records.partial_items import get_partial_header, inherit_fields, parse_cleared_fields
from nextpick.serving.catalogue.topic_catalogue import ITEM_BATCH_SIZE, Catalogue, is_withdrawal, make_withdrawal
from nextpick.streams.kafka.connections import open_producer
from nextpick.streams.kafka.consumers import FETCH_BATCH_SIZE, follow_topics
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics

UPDATE_INTERVAL_SECONDS = 0.1  # between changes to the catalogue, since each invalidates the compiled filters
MIN_ITEM_BATCH_SIZE = 16  # Fewer records are faster one at a time.


class UserDeletionResult(NamedTuple):
    matched_ids: set[str]  # the ids that had a record or were in a friend list
    friend_list_count: int  # of other users' rewritten records


async def read_side_features(settings: Settings, file_features: SideFeatures | None = None) -> SideFeatures:
    """Return the current contents of the items and users topics. Partial records inherit from `file_features`."""
    topics, side_features = Topics.from_settings(settings), SideFeatures()
    async for record in _read_topic(settings, topics.items):
        try:
            item_id, item = parse_metadata_record(record.key, record.value, "item")
            cleared_fields = _read_cleared_fields(record)
        except BadEvent:
            if not (item := _make_unavailable_item(record)):
                continue
            item_id, cleared_fields = item["item_id"], None
        if item and file_features:
            item = inherit_fields(item, cleared_fields, file_features.items.get(item_id))
        _put_metadata(side_features.items, item_id, item)
    async for record in _read_topic(settings, topics.users):
        with suppress(BadEvent):
            _put_metadata(side_features.users, *parse_metadata_record(record.key, record.value, "user"))
    return side_features


async def read_group_ids(settings: Settings) -> dict[str, str | None]:
    """Return the `group_id` of each item whose record sets or clears it. A withdrawn item keeps its last one."""
    group_ids: dict[str, str | None] = {}
    async for record in _read_topic(settings, Topics.from_settings(settings).items):
        with suppress(BadEvent):
            item_id, item = parse_metadata_record(record.key, record.value, "item")
            if item and not is_withdrawal(item):
                cleared_fields = _read_cleared_fields(record)
                if cleared_fields is None or "group_id" in item or "group_id" in cleared_fields:
                    group_ids[item_id] = get_group_id(item)
    return group_ids


async def delete_user_records(user_ids: Collection[str], settings: Settings) -> UserDeletionResult:
    """Delete the records of `user_ids`, readable or not, and remove those ids from other users' friend lists."""
    topic, erased_ids = Topics.from_settings(settings).users, set(user_ids)
    tombstones: set[tuple[str, int]] = set()  # user id and partition
    records_to_rewrite: dict[str, ConsumerRecord] = {}
    async for record in _read_topic(settings, topic):
        user_id = decode_key(record.key) or ""
        with suppress(BadEvent):
            user_id = parse_metadata_record(record.key, record.value, "user").entity_id
            # An unreadable record does not replace the previous one in a running worker, so that one is kept.
            records_to_rewrite.pop(user_id, None)
        if user_id in erased_ids:
            if record.value:
                tombstones.add((user_id, record.partition))
        elif user_id and erased_ids & read_friend_ids(record.value):
            records_to_rewrite[user_id] = record
    async with open_producer(settings) as producer:
        # Each record goes to the partition of the one that it replaces, which any partitioner may have chosen.
        futures = [
            await producer.send(topic, remove_friends(record.value, erased_ids), user_id.encode(), record.partition)
            for user_id, record in records_to_rewrite.items()
        ]
        futures += [await producer.send(topic, None, user_id.encode(), partition) for user_id, partition in tombstones]
        await asyncio.gather(*futures)
    friend_ids = {friend for record in records_to_rewrite.values() for friend in read_friend_ids(record.value)}
    matched_ids = {user_id for user_id, _ in tombstones} | (friend_ids & erased_ids)
    return UserDeletionResult(matched_ids, len(records_to_rewrite))


class CatalogueApplier:
    """Applies records of the items, withdrawn and users topics to a catalogue."""

    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self._topics, self._catalogue = Topics.from_settings(settings), catalogue
        self.recorded_withdrawals: set[str] = set()  # the item ids in the withdrawn topic
        self.pending_withdrawals: set[str] = set()  # the item ids of tombstones in the items topic

    def apply_records(self, records: Iterable[ConsumerRecord]) -> list[tuple[ConsumerRecord, str]]:
        """Return each invalid record with its error. The item of such a record becomes unavailable."""
        invalid_records = []
        for topic, topic_records in groupby(records, attrgetter("topic")):
            for batch in batched(topic_records, ITEM_BATCH_SIZE, strict=False):
                if topic == self._topics.items and len(batch) >= MIN_ITEM_BATCH_SIZE:
                    with suppress(BadEvent):  # The records are then applied one at a time.
                        self._apply_item_batch(batch)
                        continue
                for record in batch:
                    try:
                        self._apply_valid_record(record)
                    except BadEvent as error:
                        if topic == self._topics.items and (item := _make_unavailable_item(record)):
                            self._catalogue.put_item(item)
                        invalid_records.append((record, str(error)))
        return invalid_records

    def _apply_item_batch(self, records: Sequence[ConsumerRecord]) -> None:
        """Raise `BadEvent`, before any change, if a record is invalid."""
        values = [record.value for record in records]
        tombstone_indices = [] if all(values) else [index for index, value in enumerate(values) if not value]
        for index in tombstone_indices:
            item_id = parse_metadata_record(records[index].key, None, "item").entity_id
            values[index] = encode_metadata(make_withdrawal(item_id))
        items = parse_item_records([record.key for record in records], values)
        cleared_fields = [_read_cleared_fields(each) if each.headers and each.value else None for each in records]
        self._catalogue.put_items(items, cleared_fields)
        self.pending_withdrawals.update(items[index]["item_id"] for index in tombstone_indices)

    def _apply_valid_record(self, record: ConsumerRecord) -> None:
        if record.topic == self._topics.users:
            _put_metadata(self._catalogue.users, *parse_metadata_record(record.key, record.value, "user"))
        elif record.topic == self._topics.withdrawn:
            self.recorded_withdrawals.add(item_id := decode_key(record.key) or "")
            # Any record of the item that the items topic still has is newer than the withdrawal.
            if 0 < len(item_id) <= MAX_ID_LENGTH and not self._catalogue.is_listed(item_id):
                self._catalogue.withdraw_item(item_id)
        else:
            item_id, metadata = parse_metadata_record(record.key, record.value, "item")
            if metadata:
                self._catalogue.put_item(metadata, _read_cleared_fields(record))
            else:
                self._catalogue.withdraw_item(item_id)
                self.pending_withdrawals.add(item_id)


class CatalogueConsumer:
    """Applies the metadata topics to a worker's catalogue.

    Compaction eventually deletes an item's tombstone, so each withdrawal is also recorded in the withdrawn topic.
    """

    def __init__(
        self,
        settings: Settings,
        catalogue: Catalogue,
        producer: BufferedProducer,
        on_invalid_record: Callable[[TopicPartition, ConsumerRecord, str], None],
    ) -> None:
        self._settings, self._applier, self._producer = settings, CatalogueApplier(settings, catalogue), producer
        self._topics, self._on_invalid_record = Topics.from_settings(settings), on_invalid_record
        self.caught_up = asyncio.Event()

    async def run(self, include_users: bool) -> None:
        topics = [self._topics.items, self._topics.withdrawn, *([self._topics.users] if include_users else [])]
        async for records, is_caught_up in follow_topics(self._settings, topics):
            invalid_records = self._applier.apply_records(records)
            if self.caught_up.is_set():  # Otherwise each restart would report the old records again.
                for record, error in invalid_records:
                    self._on_invalid_record(TopicPartition(record.topic, record.partition), record, error)
            else:
                gc.freeze()  # Metadata has no cycles, and each collection would traverse what has been read so far.
            if is_caught_up:
                if item_ids := self._applier.pending_withdrawals - self._applier.recorded_withdrawals:
                    markers = [(item_id.encode(), b"\1", None) for item_id in item_ids]
                    self._producer.enqueue_records(self._topics.withdrawn, 0, markers)
                self._applier.pending_withdrawals.clear()
                self.caught_up.set()
                await asyncio.sleep(UPDATE_INTERVAL_SECONDS if 0 < len(records) < FETCH_BATCH_SIZE else 0)


def _read_cleared_fields(record: ConsumerRecord) -> Metadata | None:
    return parse_cleared_fields(get_partial_header(record.headers))


def _make_unavailable_item(record: ConsumerRecord) -> Metadata | None:
    """Return an unavailable item for the key of an unreadable `record`, or None if the key is no valid item id.

    Compaction deletes the key's earlier records, so the result must not depend on them: ignoring the record would
    make a sold-out item eligible after a restart.
    """
    item_id = decode_key(record.key)
    return make_withdrawal(item_id) if item_id and len(item_id) <= MAX_ID_LENGTH else None


async def _read_topic(settings: Settings, topic: str) -> AsyncIterator[ConsumerRecord]:
    """Yield the records of `topic` up to its current end offsets."""
    async with aclosing(follow_topics(settings, [topic])) as fetches:
        async for records, is_caught_up in fetches:
            for record in records:
                yield record
            if is_caught_up:
                return


def _put_metadata(metadata_by_id: dict[str, Metadata], entity_id: str, metadata: Metadata | None) -> None:
    if metadata:
        metadata_by_id[entity_id] = metadata
    else:
        metadata_by_id.pop(entity_id, None)

"""Shares users' purchases and negative events between all workers, through the compacted withheld topic.

A session and its user usually belong to different partitions, so every worker holds every user's entries. A record's
key is a whole entry, so compaction never replaces one entry with another, in whatever order workers write them.
"""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import batched
from math import inf
from operator import attrgetter

from nextpick.config.event_types import MAX_CACHED_TYPES
from nextpick.config.settings import Settings
from nextpick.serving.feed_router import FeedRouter
from nextpick.sessions.withheld_items import (
    Reason,
    WithholdingEntry,
    list_reasons,
)
from nextpick.sessions.withheld_records import WITHHELD_FORMAT, decode_entry_record, encode_entry_record
from nextpick.streams.kafka.consumers import follow_topics
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.batches import AppliedBatch
from nextpick.streams.worker.session_table import SessionTable

log = logging.getLogger(__name__)

EXPIRY_INTERVAL_SECONDS = 600
EXPIRY_BATCH_SIZE = 2000  # users; expiry yields to the event loop after each batch
EXPIRY_MARGIN_SECONDS = 86400  # for the partitions and workers whose stream time is behind this one's


class WithholdingTracker:
    """Keeps `session_table.withheld_items` equal to the withheld topic, and applies local events to it at once."""

    def __init__(
        self, settings: Settings, routers: Iterable[FeedRouter], session_table: SessionTable, producer: BufferedProducer
    ) -> None:
        self._settings, self._topic, self._routers = settings, Topics.from_settings(settings).withheld, list(routers)
        self._session_table, self._items, self._producer = session_table, session_table.withheld_items, producer
        self.caught_up = asyncio.Event()
        self._get_classifier = lru_cache(1)(self._build_classifier)

    def apply_batch(self, batch: AppliedBatch) -> None:
        """Store the entries of the events in `batch`, and set `withheld_item_ids` of each update that has a user.

        The entries are enqueued with the batch's other outputs, so they are durable before its offsets are committed.
        """
        updates = [update for update in batch.updates if update.user_id or update.event.user_id]
        if not updates and not batch.outgoing_events:
            return
        # An update sees the entries up to its own time, from whichever partition they come.
        if pending_entries := self._list_entries(batch):
            pending_entries.sort(key=lambda pair: pair[0].timestamp)
            pending_entries.reverse()
            updates.sort(key=attrgetter("event.timestamp"))
        select_variants = self._routers[0].get_pipeline().groups.select_variants
        find_item_ids, add_entry = self._items.find_item_ids, self._items.add_entry
        for update in updates:
            timestamp = update.event.timestamp
            while pending_entries and pending_entries[-1][0].timestamp <= timestamp:
                add_entry(*pending_entries.pop(), select_variants)
            update.withheld_item_ids = find_item_ids(update.event.user_id or update.user_id or "", timestamp)
        for entry, arrival_time in reversed(pending_entries):  # from before a login that has an earlier timestamp
            add_entry(entry, arrival_time, select_variants)
        self._publish_changes()

    def restore_record(self, key: bytes | None, value: bytes | None) -> None:
        """Apply one record of the withheld topic. One that no worker can have written is skipped."""
        if decoded := decode_entry_record(key, value):
            self._items.restore_entry(*decoded)
        elif value is not None:  # the tombstones that trigger compaction have no entry as their key
            log.warning("Skipped a record of %s that does not have format %d", self._topic, WITHHELD_FORMAT)

    def get_negative_threshold(self) -> float | None:
        """Return the rating below which an event is negative, or None if no live release has such a threshold."""
        return self._get_rating_scale()[0]

    async def follow_topic(self) -> None:
        """Apply the withheld topic until cancelled, and write the tombstones of erased and expired entries."""
        async for records, is_caught_up in follow_topics(self._settings, [self._topic]):
            self._session_table.apply_erasures()
            for record in records:
                self.restore_record(record.key, record.value)
            if is_caught_up:  # until then, the topic may already have these tombstones
                self._publish_changes()
                self.caught_up.set()
                await asyncio.sleep(0)

    async def expire_entries_periodically(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_INTERVAL_SECONDS)
            watermark = self._session_table.get_stream_time() - EXPIRY_MARGIN_SECONDS
            for user_ids in batched(self._items.list_user_ids(), EXPIRY_BATCH_SIZE, strict=False):
                self._items.delete_expired_entries(user_ids, watermark)
                await asyncio.sleep(0)

    def _list_entries(self, batch: AppliedBatch) -> list[tuple[WithholdingEntry, float]]:
        """Return the entries of the events in `batch`, each with its arrival time. A login adds its session's."""
        classify, entries = self._get_classifier(*self._get_rating_scale()), []
        session_updates = [update for update in batch.updates if not update.is_profile_update]
        for update, record_time in zip(session_updates, batch.record_times, strict=True):
            if (user_id := update.user_id) is None:
                continue
            # `feedback` omits a cart event that cancels nothing in its session, though it may cancel a user's entry.
            has_anonymous_events = update.is_login and update.session_length > 1
            for each in (*update.feedback, *update.session) if has_anonymous_events else (update.interaction,):
                for reason in classify(each.event_type, each.rating):
                    arrival_time = record_time if record_time >= 0 else update.event.timestamp
                    entries.append((WithholdingEntry(user_id, each.item_id, reason, each.timestamp), arrival_time))
        # A forwarded purchase counts at once, because later events are answered before it reaches its session.
        for envelope in batch.outgoing_events:
            event, record_time = envelope.payload, envelope.record_time
            if "purchase" in classify(event.event_type, event.rating):
                entry = WithholdingEntry(event.user_id or "", event.item_id, "purchase", event.timestamp)
                entries.append((entry, record_time if record_time >= 0 else event.timestamp))
        return entries

    def _get_rating_scale(self) -> tuple[float | None, float, float]:
        """Return the negative threshold and the lowest and highest valid rating of the first rated release."""
        for release in filter(None, (router.releases.live for router in self._routers)):
            if (negative_below := release.index.vocabulary.negative_below) is not None:
                return negative_below, *release.rating_range
        return None, -inf, inf

    def _build_classifier(
        self, negative_below: float | None, min_rating: float, max_rating: float
    ) -> Callable[[str, float | None], Sequence[Reason]]:
        event_types = self._settings.create_event_types(negative_below)

        @lru_cache(MAX_CACHED_TYPES)
        def classify_event(event_type: str, rating: float | None) -> Sequence[Reason]:
            is_valid = rating is not None and min_rating <= rating <= max_rating
            return list_reasons(event_types, event_type, rating if is_valid else None)

        return classify_event

    def _publish_changes(self) -> None:
        if changes := self._items.drain_changes():
            records = [(*encode_entry_record(entry, arrival_time), None) for entry, arrival_time in changes.items()]
            self._producer.enqueue_records(self._topic, 0, records)

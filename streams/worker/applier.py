"""Applies events to sessions, and profile updates to profiles, exactly once. Erased users' events are skipped."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import repeat
from operator import attrgetter

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.events import Event
from nextpick.sessions.sessionizer import ProfileUpdate, Sessionizer, SessionUpdate
from nextpick.sessions.short_profiles import apply_short_update, create_short_update
from nextpick.sessions.store import StoredProfile, StoredSession, get_profile_key
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.topic_metadata import format_topic_label
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.batches import (
    ITEM_INDEX_BITS,
    AppliedBatch,
    Envelope,
    OutgoingProfileUpdates,
    SourceBatch,
    parse_source_id,
)
from nextpick.streams.worker.changelog import PartitionState
from nextpick.streams.worker.dead_letters import DeadLetterPublisher
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.session_table import SessionTable

_ITEM_INDEX_MASK = (1 << ITEM_INDEX_BITS) - 1
_get_offset, _get_record_time = attrgetter("offset"), attrgetter("record_time")

type EventsBySource = dict[int, list[Envelope[Event]]]


class OffsetConflictError(NextpickError):
    """Offsets that the stored sessions have applied now hold other events."""


class EventApplier:
    def __init__(
        self,
        settings: Settings,
        session_table: SessionTable,
        erasures: ErasureLog,
        dead_letters: DeadLetterPublisher,
        metrics: WorkerMetrics,
    ) -> None:
        self._topics, self._sessionizer = Topics.from_settings(settings), Sessionizer.from_settings(settings)
        self._has_user_feeds = any(feed.based_on == "user" for feed in settings.get_served_feeds().values())
        self._session_table, self._erasures = session_table, erasures
        self._dead_letters, self._metrics = dead_letters, metrics

    def apply_events(self, batches: list[SourceBatch]) -> AppliedBatch:
        updates: list[SessionUpdate] = []
        events_by_partition: defaultdict[int, EventsBySource] = defaultdict(dict)
        for batch in batches:
            state, source_id = self._session_table.get_partition(batch.partition), batch.source_id
            try:
                if batch.profile_updates:
                    updates += self._update_profiles(state, batch)
                elif events := self._drop_replayed_events(state, source_id, batch.events):
                    events_by_partition[batch.partition].setdefault(source_id, []).extend(events)
            except OffsetConflictError as error:
                if batch.forwarded_record is None:
                    raise
                # The batch has changed no state. If the events topic itself was truncated, the workers that read it
                # directly see the conflict too, and exit.
                self._dead_letters.log_and_publish_record(batch.topic_partition, batch.forwarded_record, str(error))
        record_times, profile_updates = [], []
        for partition, events_by_source in events_by_partition.items():
            applied = self._update_sessions(partition, events_by_source)
            updates += applied.updates
            record_times += applied.record_times
            profile_updates += applied.profile_updates
        outgoing_events = [each for batch in batches for each in batch.outgoing_events if each.payload.user_id]
        if self._erasures.count:
            outgoing_events = [each for each in outgoing_events if not self._is_erased(each.payload, each.record_time)]
        return AppliedBatch(updates, record_times, profile_updates, outgoing_events)

    def _update_sessions(self, partition: int, events_by_source: EventsBySource) -> AppliedBatch:
        state = self._session_table.get_partition(partition)
        id_prefixes = {source_id: self._format_id_prefix(source_id) for source_id in events_by_source}
        sessions, dirty_sessions, apply_event = state.sessions, state.dirty_sessions, self._sessionizer.apply_event
        get_session, now = sessions.get, time.time()
        has_erasures, has_user_feeds = self._erasures.count > 0, self._has_user_feeds
        updates, record_times, profile_updates = [], [], defaultdict(list)
        for source_id, envelope in _merge_sources(events_by_source):
            offset, record_time, event = envelope.offset, envelope.record_time, envelope.payload
            if has_erasures and self._is_erased(event, record_time):
                self._metrics.erased.inc()
                continue
            key = event.session_id or event.session_key
            if (session := get_session(key)) is None:
                session = sessions[key] = StoredSession()
            if not session.advance_offset(source_id, offset):
                self._metrics.replays.inc()
                continue
            dirty_sessions[key] = session
            response_id = _format_response_id(id_prefixes[source_id], offset)
            if (update := apply_event(event, session, now, response_id)) is None:
                self._metrics.duplicates.inc()
                continue
            updates.append(update)
            record_times.append(record_time)
            if event.user_id is not None and (has_user_feeds or not update.is_passive):
                profile_update = (ProfileUpdate.from_session_update if has_user_feeds else create_short_update)(update)
                profile_updates[source_id].append(Envelope(offset, record_time, profile_update))
        outgoing = [OutgoingProfileUpdates(source_id, partition, each) for source_id, each in profile_updates.items()]
        return AppliedBatch(updates, record_times, outgoing)

    def _update_profiles(self, state: PartitionState, batch: SourceBatch) -> list[SessionUpdate]:
        updates, has_erasures, id_prefix = [], self._erasures.count > 0, self._format_id_prefix(batch.source_id)
        for envelope in self._drop_replayed_events(state, batch.source_id, batch.profile_updates):
            event = envelope.payload.event
            if has_erasures and self._is_erased(event, envelope.record_time):
                continue
            key = get_profile_key(event.user_id)
            if (profile := state.profiles.get(key)) is None:
                profile = state.profiles[key] = StoredProfile()
            if not profile.advance_offset(batch.source_id, envelope.offset):
                self._metrics.replays.inc()
                continue
            state.dirty_sessions[key] = profile
            if not self._has_user_feeds:
                apply_short_update(envelope.payload, profile)
                continue
            response_id = _format_response_id(id_prefix, envelope.offset)
            updates.append(self._sessionizer.apply_profile_update(envelope.payload, profile, response_id))
        return updates

    def _drop_replayed_events[Payload](
        self, state: PartitionState, source_id: int, envelopes: list[Envelope[Payload]]
    ) -> list[Envelope[Payload]]:
        """Return the `envelopes` after `state.applied_offsets[source_id]`, and advance that offset and stream time."""
        if replay_count := bisect_right(envelopes, state.applied_offsets.get(source_id, -1), key=_get_offset):
            # Offsets that were applied before must hold the same events, or skipping them would lose new ones.
            if max(map(_get_record_time, envelopes[:replay_count])) > state.max_record_times[source_id]:
                raise OffsetConflictError(
                    f"{self._topics.events} has new events at offsets that the stored sessions have had. "
                    f"Stop the workers and delete {self._topics.sessions} and {self._topics.forwarded}."
                )
            self._metrics.replays.inc(replay_count)
        if envelopes := envelopes[replay_count:]:
            record_times = list(map(_get_record_time, envelopes))
            state.applied_offsets[source_id], stream_time = envelopes[-1].offset, record_times[-1]
            if stream_time > (now := time.time()):
                # `now` is only the last resort: for a worker that is catching up, it is in the future too.
                stream_time = max((record_time for record_time in record_times if record_time <= now), default=now)
            state.stream_times[source_id] = max(state.stream_times.get(source_id, 0), stream_time)
            state.max_record_times[source_id] = max(state.max_record_times.get(source_id, 0), *record_times)
        return envelopes

    def _is_erased(self, event: Event, record_time: float) -> bool:
        return min(event.timestamp, record_time) <= self._erasures.get_cutoff(event.user_id, event.session_id)

    def _format_id_prefix(self, source_id: int) -> str:
        topic_id_hash, partition = parse_source_id(source_id)
        return f"{format_topic_label(self._topics.events, topic_id_hash)}:{partition}:"


def _merge_sources(events_by_source: EventsBySource) -> Iterable[tuple[int, Envelope[Event]]]:
    """Return each event with its source id, by record time. Events with no key are then not late in their sessions."""
    if len(events_by_source) == 1:
        [(source_id, events)] = events_by_source.items()
        return zip(repeat(source_id), events)
    pairs: list[tuple[int, Envelope[Event]]] = []
    sort_keys: list[float] = []
    for source_id, events in events_by_source.items():
        pairs += zip(repeat(source_id), events)
        # These ascend even if record times do not, so that a source keeps its offset order.
        sort_keys += sorted(map(_get_record_time, events))
    return map(pairs.__getitem__, sorted(range(len(pairs)), key=sort_keys.__getitem__))


def _format_response_id(id_prefix: str, offset: int) -> str:
    """Append the record's offset to `id_prefix`, and the item's index in the record unless it is 0."""
    if item_index := offset & _ITEM_INDEX_MASK:
        return f"{id_prefix}{offset >> ITEM_INDEX_BITS}:{item_index}"
    return f"{id_prefix}{offset >> ITEM_INDEX_BITS}"

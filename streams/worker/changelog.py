"""The state of one partition, and its records in the changelog.

Each new owner writes under a higher epoch, which is part of a record's key, and recovery keeps the highest. So a
stalled former owner that resumes cannot overwrite the newer records, and compaction cannot remove them either.
"""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat

from aiokafka import ConsumerRecord

from nextpick.sessions.store import PROFILE_KEY_PREFIX, SessionStore, StoredProfile, StoredSession, parse_user_id
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.producer import ProducerRecord
from nextpick.streams.worker.changelog_records import (
    CHANGELOG_FORMAT,
    decode_fields,
    decode_key,
    decode_session,
    encode_key,
    encode_session,
    encode_value,
)

# A source that has been idle for group_timeout plus this long no longer delays eviction.
IDLE_SOURCE_MARGIN_SECONDS = 23
EVICTION_BATCH_SIZE = 20_000


def _get_start_time(session: StoredSession) -> float:
    """Return the earliest known time of `session`, which has no interactions if all its events were passive."""
    return min([session.last_stream_time, *(each.timestamp for each in session.get_interactions()[:1])])


class PartitionState:
    """A source is a sequence of events with increasing offsets; see the `batches` module."""

    def __init__(self, group_timeout: float = 0, erasures: ErasureLog | None = None) -> None:
        self.sessions, self.profiles = SessionStore(), SessionStore()
        self.dirty_sessions: dict[str, StoredSession] = {}  # sessions and profiles changed since the last checkpoint
        # The last offset applied from each source. These outlive sessions, so a replay cannot recreate an evicted one.
        self.applied_offsets: dict[int, int] = {}
        # Each source's latest record time. Eviction follows these, not the wall clock or the events' own timestamps.
        self.stream_times: dict[int, float] = {}
        # The same, including record times in the future: no applied event has a later one.
        self.max_record_times: dict[int, float] = {}
        # The worker's wall clock when events were last checkpointed. Recovery reads it from the changelog's timestamps.
        self.checkpoint_time = 0.0
        self.changelog_offset = -1  # of the last changelog record that this state reflects
        self.epoch = 0
        # A dead worker's sources are idle until its partitions move, and their events must still find their sessions.
        self._idle_source_timeout = group_timeout + IDLE_SOURCE_MARGIN_SECONDS
        self._source_activity_times: dict[int, float] = {}  # monotonic
        self._watermark = 0.0  # the stream time of the slowest active source, at the last checkpoint
        self._erasures = erasures or ErasureLog()
        self._applied_erasure_count = 0  # the erasures that lookups apply
        self._scanned_erasure_count = 0  # the erasures that cover no stored session
        self._removed_sessions: list[StoredSession] = []
        self._offsets_record: tuple[bytes, bytes] | None = None  # the newest one in the changelog
        self._stored_offsets: dict[int, int] = {}
        self._stored_offsets_epoch = 0
        self._obsolete_keys: set[bytes] = set()  # changelog keys that need a tombstone
        self._needs_sorting = False
        self.is_recovered = False  # until then, erasures are not applied and no tombstones are written

    def get_store(self, key: str) -> SessionStore:
        return self.profiles if key.startswith(PROFILE_KEY_PREFIX) else self.sessions

    def get_idle_seconds(self, key: str, session: StoredSession) -> float:
        """Return the time since the last event of `session`, or 0 if that event has not been checkpointed.

        Record timestamps come from the producers' clocks and lag while the worker catches up, so they are never
        compared with the wall clock. They measure the time up to the partition's last event, and it the time since.
        """
        if key in self.dirty_sessions:
            return 0
        stream_time = max(self.stream_times.values(), default=session.last_stream_time)
        return stream_time - session.last_stream_time + time.time() - self.checkpoint_time

    def drain_removed_sessions(self) -> list[StoredSession]:
        """Return the sessions that have left memory since the last call, so that the feeds can free their rows."""
        sessions, self._removed_sessions = self._removed_sessions, []
        return sessions

    def restore_fetch(self, records: Sequence[ConsumerRecord], last_offset: int) -> None:
        """Apply changelog `records`, which are all that compaction has left up to `last_offset`."""
        self.restore_records((record.key, record.value) for record in records if record.offset > self.changelog_offset)
        self.changelog_offset = last_offset
        write_time_ms = max((record.timestamp or 0 for record in records if record.value), default=0)
        self.checkpoint_time = max(self.checkpoint_time, write_time_ms / 1000)

    def restore_records(self, records: Iterable[tuple[bytes, bytes | None]]) -> None:
        """Apply changelog (key, value) pairs."""
        self._needs_sorting, self.is_recovered = True, False
        self._applied_erasure_count = self._scanned_erasure_count
        self.sessions.delete_if_erased = self.profiles.delete_if_erased = None
        restored_values: dict[str, bytes] = {}
        for record_key, value in records:
            epoch, key = decode_key(record_key)
            store = self.get_store(key or "")
            current = store.get(key) if key else None
            current_epoch = self._stored_offsets_epoch if key is None else current.epoch if current else 0
            self.epoch = max(self.epoch, epoch)
            self._obsolete_keys.discard(record_key)
            if value is None:
                if current and current_epoch == epoch:
                    self._remove_session(key, current)
                    restored_values.pop(key, None)
                continue
            if current_epoch not in (0, epoch):
                self._obsolete_keys.add(encode_key((min(epoch, current_epoch), key)))
            if epoch < current_epoch:
                continue
            if key is None:
                self.applied_offsets, self.stream_times, self.max_record_times = decode_fields(value)
                self._stored_offsets_epoch, self._stored_offsets = epoch, self.applied_offsets.copy()
                self._offsets_record = record_key, value
            else:
                if current:
                    self._removed_sessions.append(current)
                store[key] = decode_session(value, StoredSession if store is self.sessions else StoredProfile, epoch)
                restored_values[key] = value
        for store in self.sessions, self.profiles:
            sessions = {key: store.cache[key] for key in restored_values if key in store.cache}
            store.record_changes(sessions, [restored_values[key] for key in sessions])
            if self._scanned_erasure_count and any(self._is_erased(*entry, after=0) for entry in sessions.items()):
                self._applied_erasure_count = 0
                self._end_erasure_scan(0)  # the record's writer did not know of the erasure yet

    def begin_epoch(self, source_ids: Sequence[int], claim_time: float) -> None:
        """Begin a new epoch, once recovery is complete. Each of `source_ids` counts as active from now."""
        # Using the wall clock outranks a former owner that stalled before it wrote anything.
        self.epoch = max(self.epoch + 1, int(claim_time * 1000))
        self.is_recovered = True
        self._source_activity_times = dict.fromkeys([*source_ids, *self.applied_offsets], time.monotonic())
        if self._needs_sorting:
            self.sessions.sort_by_stream_time()
            self.profiles.sort_by_stream_time()
            self._needs_sorting = False

    def apply_erasures(self) -> None:
        """Hide the sessions and profiles that began before their erasure. A replay skips their events.

        The log has only hashes, so any session may be erased. Lookups check each until `scan_for_deletions` has ended.
        """
        if self._applied_erasure_count == self._erasures.count or not self.is_recovered:
            return
        previous_count, self._applied_erasure_count = self._applied_erasure_count, self._erasures.count
        self.sessions.delete_if_erased = self.profiles.delete_if_erased = self._delete_if_erased
        for key, session in list(self.dirty_sessions.items()):
            if self._is_erased(key, session, after=previous_count):
                self._delete_session(key, session)

    def scan_for_deletions(self, session_timeout: float, profile_timeout: float) -> Iterator[None]:
        """Delete the erased sessions and profiles, if there are any. It yields after each batch of work."""
        if (erasure_count := self._applied_erasure_count) == self._scanned_erasure_count:
            return
        epoch = self.epoch
        for store in self.sessions, self.profiles:
            for entries in store.scan_entries():
                if not self.is_recovered or self.epoch != epoch:
                    return  # recovery adds sessions that this scan would miss
                for key, session in entries:
                    self._delete_if_erased(key, session)
                yield
        if self.is_recovered and self.epoch == epoch:
            self._end_erasure_scan(erasure_count)

    def create_checkpoint(self, session_timeout: float, profile_timeout: float) -> list[ProducerRecord]:
        """Evict what has timed out, and return the changelog records for the changes since the last call.

        Every prefix of the records is a consistent state.
        """
        if self.applied_offsets == self._stored_offsets and not (self._obsolete_keys and self.is_recovered):
            return []
        now = time.monotonic()
        for source_id, _ in self.applied_offsets.items() - self._stored_offsets.items():
            self._source_activity_times[source_id] = now
        records = []
        # 1. Claim the partition, so that a former owner's offsets never apply to this owner's sessions.
        if self._stored_offsets_epoch != self.epoch:
            records.append(self._create_offsets_record())
        # 2. Sessions. If the offsets record is never written, `last_applied_offsets` skips each session's replays.
        sessions, self.dirty_sessions = self.dirty_sessions, {}
        profile_keys = [key for key, session in sessions.items() if type(session) is StoredProfile]
        profiles = {key: sessions.pop(key) for key in profile_keys}
        records += self._create_session_records(self.sessions, sessions)
        records += self._create_session_records(self.profiles, profiles)
        # 3. Offsets.
        if self.applied_offsets != self._stored_offsets:
            self.checkpoint_time = time.time()
        self._stored_offsets = self.applied_offsets.copy()
        records.append(self._create_offsets_record())
        # 4. Tombstones, which are safe only after the offsets.
        self._evict_idle_sessions(now, session_timeout, profile_timeout)
        records += [(key, None, None) for key in self._obsolete_keys]
        self._obsolete_keys = set()
        return records

    def acknowledge_checkpoint(self, records: list[ProducerRecord], written_offsets: range) -> None:
        """Note that Kafka has the `records` of a checkpoint. `written_offsets` ends with theirs, if they are adjacent.

        A state need not read back the records that it has just written. It must read any other record, even one from
        this worker, so its offset advances only if no record lies in between.
        """
        expected_offsets = range(self.changelog_offset + 1, self.changelog_offset + 1 + len(records))
        if written_offsets[-len(records) :] == expected_offsets:
            self.changelog_offset = expected_offsets[-1]

    def trim_caches(self, max_count: int) -> None:
        """Keep at most `max_count` sessions, and as many profiles, in memory. A changed one waits for a checkpoint."""
        if not self.dirty_sessions:
            self._removed_sessions += self.sessions.trim_cache(max_count) + self.profiles.trim_cache(max_count)

    def close(self) -> None:
        """Release the partition. Its sessions count as removed."""
        self.is_recovered = False
        self._removed_sessions += [*self.sessions.cache.values(), *self.profiles.cache.values()]

    def _create_session_records(self, store: SessionStore, sessions: dict[str, StoredSession]) -> list[ProducerRecord]:
        epoch, stream_time = self.epoch, max(self.stream_times.values(), default=0)
        for key, session in sessions.items():
            if session.epoch and session.epoch != epoch:
                self._obsolete_keys.add(encode_key((session.epoch, key)))
            session.epoch, session.last_stream_time = epoch, stream_time
        record_keys, values = [encode_key((epoch, key)) for key in sessions], [*map(encode_session, sessions.values())]
        if self._obsolete_keys:
            self._obsolete_keys.difference_update(record_keys)  # a session may have been erased and then recreated
        store.record_changes(sessions, values)
        return list(zip(record_keys, values, repeat(None), strict=False))

    def _create_offsets_record(self) -> ProducerRecord:
        if self._stored_offsets_epoch not in (0, self.epoch):
            self._obsolete_keys.add(encode_key((self._stored_offsets_epoch, None)))
        value = encode_value((CHANGELOG_FORMAT, self._stored_offsets, self.stream_times, self.max_record_times))
        self._stored_offsets_epoch, self._offsets_record = self.epoch, (encode_key((self.epoch, None)), value)
        return *self._offsets_record, None

    def _evict_idle_sessions(self, now: float, session_timeout: float, profile_timeout: float) -> None:
        """Evict by the stream time of the slowest active source. This only frees space, and changes no response."""
        activity_times = self._source_activity_times.items()
        active_sources = (source for source, last_time in activity_times if now - last_time < self._idle_source_timeout)
        self._watermark = min((self.stream_times.get(source, 0) for source in active_sources), default=0)
        for store, timeout in (self.sessions, session_timeout), (self.profiles, profile_timeout):
            for key, session in store.list_idle_entries(self._watermark - timeout, EVICTION_BATCH_SIZE):
                self._delete_session(key, session)

    def _is_erased(self, key: str, session: StoredSession, after: int) -> bool:
        cutoff = self._erasures.get_cutoff(parse_user_id(key) or session.user_id, key, after)
        return cutoff > 0 and _get_start_time(session) <= cutoff

    def _delete_if_erased(self, key: str, session: StoredSession) -> bool:
        """A dirty session is exempt: it has been checked, or was created after the erasure."""
        if key in self.dirty_sessions or not self._is_erased(key, session, after=self._scanned_erasure_count):
            return False
        self._delete_session(key, session)
        return True

    def _end_erasure_scan(self, erasure_count: int) -> None:
        self._scanned_erasure_count = erasure_count
        if erasure_count == self._applied_erasure_count:
            self.sessions.delete_if_erased = self.profiles.delete_if_erased = None

    def _delete_session(self, key: str, session: StoredSession) -> None:
        """Remove `session`, and schedule its tombstone."""
        self._remove_session(key, session)
        if session.epoch:
            self._obsolete_keys.add(encode_key((session.epoch, key)))

    def _remove_session(self, key: str, session: StoredSession) -> None:
        self.dirty_sessions.pop(key, None)
        del self.get_store(key)[key]
        self._removed_sessions.append(session)

"""The state of one partition, with a local copy from which recovery resumes."""

import logging
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple
from zlib import crc32

import msgspec
from aiokafka import ConsumerRecord

from nextpick.sessions.store import StoredProfile, StoredSession
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.producer import ProducerRecord
from nextpick.streams.worker.changelog import PartitionState
from nextpick.streams.worker.local_state.database import InvalidStateError, PartitionDatabase
from nextpick.streams.worker.local_state.disk_store import DiskSessionStore

log = logging.getLogger(__name__)

SAVE_BATCH_SIZE = 1000  # changes; writing them blocks the event loop for about 2 ms
# An uncached session is deleted at most this long after its timeout, or a quarter of the timeout if that is shorter.
MAX_EXPIRY_DELAY_SECONDS = 3600
_SNAPSHOT_KEY = b"metadata"


class ChangelogPosition(NamedTuple):
    offset: int
    checksum: int  # of that record

    @classmethod
    def from_record(cls, offset: int, key: bytes | None, value: bytes | None) -> ChangelogPosition:
        return cls(offset, crc32(value or b"", crc32(key or b"")))


class _Snapshot(msgspec.Struct):
    """The rest of a partition's state, which is written atomically with its sessions."""

    position: ChangelogPosition  # the database reflects at least the changelog up to here
    offsets_record: tuple[bytes, bytes] | None
    obsolete_keys: set[bytes]
    epoch: int
    checkpoint_time: float
    entry_counts: list[int]  # of the sessions and the profiles
    min_stream_times: list[float]
    erasure_fingerprint: tuple[int, float]  # of the erasures of which the files have no trace


class DiskPartitionState(PartitionState):
    """The database gets only what Kafka has acknowledged, so it is never ahead of the changelog."""

    sessions: DiskSessionStore
    profiles: DiskSessionStore

    def __init__(
        self, database: PartitionDatabase, changelog_range: range, group_timeout: float, erasures: ErasureLog
    ) -> None:
        """Resume from `database` if its position is among the changelog's current offsets, `changelog_range`."""
        super().__init__(group_timeout, erasures)
        self.database = database
        self.sessions = DiskSessionStore(database, b"s", StoredSession)
        self.profiles = DiskSessionStore(database, b"p", StoredProfile)
        self._stores = self.sessions, self.profiles
        self._position = ChangelogPosition(-1, 0)
        self._is_reading_tail = False
        self._is_saving = True
        self._created_checkpoint_count, self._acknowledged_checkpoint_count = 0, 0
        self._purged_erasure_count = 0  # the erasures of which the files have no trace
        self._min_checkpoints_for_purge = 0
        self._saved_snapshot = b""
        self.has_unflushed_writes = False
        try:
            self._load_snapshot(changelog_range)
        except InvalidStateError:
            database.clear()

    def restore_fetch(self, records: Sequence[ConsumerRecord], last_offset: int) -> None:
        records = [record for record in records if record.offset > self.changelog_offset]
        if self._is_reading_tail:
            self._check_tail(records, last_offset)
        super().restore_fetch(records, last_offset)
        if records:
            self._position = ChangelogPosition.from_record(records[-1].offset, records[-1].key, records[-1].value)
        self.save_changes(SAVE_BATCH_SIZE)

    def begin_epoch(self, source_ids: Sequence[int], claim_time: float) -> None:
        super().begin_epoch(source_ids, claim_time)
        self._is_reading_tail = False

    def create_checkpoint(self, session_timeout: float, profile_timeout: float) -> list[ProducerRecord]:
        records = super().create_checkpoint(session_timeout, profile_timeout)
        self._created_checkpoint_count += bool(records)
        return records

    def acknowledge_checkpoint(self, records: list[ProducerRecord], written_offsets: range) -> None:
        previous_offset = self.changelog_offset
        super().acknowledge_checkpoint(records, written_offsets)
        if self.changelog_offset != previous_offset:
            self._position = ChangelogPosition.from_record(self.changelog_offset, *records[-1][:2])
        self._acknowledged_checkpoint_count += 1
        self.save_changes(SAVE_BATCH_SIZE)

    def save_changes(self, min_count: int = 0) -> bool:
        """Write the checkpointed changes, if there are at least `min_count`. Return whether the database has all."""
        change_count = sum(len(store.unsaved_values) for store in self._stores)
        is_acknowledged = self._acknowledged_checkpoint_count == self._created_checkpoint_count
        if change_count < min_count or not (self._is_saving and is_acknowledged):
            return False
        snapshot = msgspec.msgpack.encode(self._create_snapshot())
        if change_count or (self._position.offset >= 0 and snapshot != self._saved_snapshot):
            changes = chain(*(store.iter_unsaved_changes() for store in self._stores), [(_SNAPSHOT_KEY, snapshot)])
            if not self.database.write_changes(changes):
                return False
            self.sessions.unsaved_values, self.profiles.unsaved_values = {}, {}
            self._saved_snapshot, self.has_unflushed_writes = snapshot, True
        return True

    def stop_saving(self) -> None:
        self._is_saving = False

    def get_purgeable_erasure_count(self) -> int | None:
        """Return the number of erasures that the next save and a compaction remove from the files, if any is new."""
        has_written_tombstones = self._acknowledged_checkpoint_count >= self._min_checkpoints_for_purge
        # A snapshot has the keys that await a tombstone, and those contain ids.
        if self._scanned_erasure_count > self._purged_erasure_count and (
            has_written_tombstones or not self._obsolete_keys
        ):
            return self._scanned_erasure_count
        return None

    def mark_purged(self, erasure_count: int) -> None:
        self._purged_erasure_count = min(erasure_count, self._scanned_erasure_count)

    def scan_for_deletions(self, session_timeout: float, profile_timeout: float) -> Iterator[None]:
        """Also delete the idle sessions and profiles that are not cached. An index by time would double the writes."""
        yield from super().scan_for_deletions(session_timeout, profile_timeout)
        for store, timeout in (self.sessions, session_timeout), (self.profiles, profile_timeout):
            min_stream_time = self._watermark - timeout
            if min_stream_time <= store.min_stream_time + min(timeout / 4, MAX_EXPIRY_DELAY_SECONDS):
                continue
            for entries in store.scan_saved_entries():
                if not self.is_recovered:
                    return
                for key, session in entries:
                    if session.last_stream_time < min_stream_time:
                        self._delete_session(key, session)
                yield
            store.min_stream_time = min_stream_time

    def close(self) -> None:
        self.save_changes()
        self.stop_saving()
        self.database.close()
        super().close()

    def _end_erasure_scan(self, erasure_count: int) -> None:
        super()._end_erasure_scan(erasure_count)
        self._purged_erasure_count = min(self._purged_erasure_count, erasure_count)
        self._min_checkpoints_for_purge = self._created_checkpoint_count + 1

    def _check_tail(self, unread_records: list[ConsumerRecord], last_offset: int) -> None:
        """Require the record at the saved position to be unchanged, and every offset after it to have its record."""
        if len(unread_records) < last_offset - self.changelog_offset:
            raise self.database.invalidate("records after its position, perhaps tombstones, have been compacted away")
        for record in unread_records[:1]:
            position = ChangelogPosition.from_record(record.offset, record.key, record.value)
            if position.offset == self._position.offset and position != self._position:
                raise self.database.invalidate(f"the changelog has another record at offset {record.offset}")

    def _create_snapshot(self) -> _Snapshot:
        entry_counts = [len(store) for store in self._stores]
        for session in self.dirty_sessions.values():
            if not session.epoch:  # it has no record yet
                entry_counts[type(session) is StoredProfile] -= 1
        return _Snapshot(
            self._position,
            self._offsets_record,
            self._obsolete_keys,
            self.epoch,
            self.checkpoint_time,
            entry_counts,
            [store.min_stream_time for store in self._stores],
            self._erasures.compute_fingerprint(self._purged_erasure_count),
        )

    def _load_snapshot(self, changelog_range: range) -> None:
        if not (value := self.database.read_value(_SNAPSHOT_KEY)):
            return
        snapshot = msgspec.msgpack.decode(value, type=_Snapshot)
        if snapshot.position.offset not in changelog_range:
            raise self.database.invalidate(f"the changelog has no offset {snapshot.position.offset}")
        log.info("Resuming from %s at changelog offset %d", self.database.path, snapshot.position.offset)
        self.restore_records([snapshot.offsets_record] if snapshot.offsets_record else [])
        # The record at the position is read again, to verify that this is the same changelog.
        self._position, self.changelog_offset = snapshot.position, snapshot.position.offset - 1
        self._is_reading_tail = True
        self._obsolete_keys, self.epoch = snapshot.obsolete_keys, snapshot.epoch
        self.checkpoint_time = snapshot.checkpoint_time
        self.sessions.min_stream_time, self.profiles.min_stream_time = snapshot.min_stream_times
        self.sessions.uncached_count, self.profiles.uncached_count = snapshot.entry_counts
        erasure_count = snapshot.erasure_fingerprint[0]
        if snapshot.erasure_fingerprint == self._erasures.compute_fingerprint(erasure_count):
            self._applied_erasure_count = self._scanned_erasure_count = self._purged_erasure_count = erasure_count

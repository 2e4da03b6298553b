"""A session store on disk, behind a bounded cache."""

from collections.abc import Iterator
from itertools import islice
from math import inf

from nextpick.sessions.store import SCAN_BATCH_SIZE, SessionEntry, SessionStore, StoredSession
from nextpick.streams.worker.changelog_records import decode_session
from nextpick.streams.worker.local_state.database import PartitionDatabase

# The cache holds proportionally fewer sessions if their mean record is larger than this.
NOMINAL_RECORD_BYTES = 1024
_SIZE_SAMPLE_COUNT = 10_000  # the mean follows about this many of the latest records
_EPOCH_BYTES = 8


class DiskSessionStore(SessionStore):
    """A stored value is the session's epoch and then its changelog value, so no session is encoded twice."""

    def __init__(self, database: PartitionDatabase, key_prefix: bytes, session_class: type[StoredSession]) -> None:
        super().__init__()
        self._database, self._key_prefix, self._session_class = database, key_prefix, session_class
        # The values that the database lacks, with None for a deletion. A session is written once for many checkpoints.
        self.unsaved_values: dict[str, bytes | None] = {}
        self.min_stream_time = inf  # no uncached session was last used before this
        self._sampled_bytes, self._sampled_count = 0, 0

    def __delitem__(self, key: str) -> None:
        super().__delitem__(key)
        self.unsaved_values[key] = None

    def scan_entries(self) -> Iterator[list[SessionEntry]]:
        yield from self._scan_keys([*self.cache, *(key for key in self.unsaved_values if key not in self.cache)])
        yield from self.scan_saved_entries()

    def scan_saved_entries(self) -> Iterator[list[SessionEntry]]:
        """Like `scan_entries`, for those that are only in the database."""
        start_key, stop_key = self._key_prefix, self._key_prefix + b"\xff"  # no UTF-8 text has that byte
        while self.uncached_count and (pairs := self._database.read_range(start_key, stop_key, SCAN_BATCH_SIZE)):
            start_key = pairs[-1][0] + b"\0"
            yield [
                (key, self._decode_value(value))
                for stored_key, value in pairs
                if (key := stored_key.removeprefix(self._key_prefix).decode()) not in self.cache
                and key not in self.unsaved_values
            ]

    def record_changes(self, sessions: dict[str, StoredSession], values: list[bytes]) -> None:
        super().record_changes(sessions, values)
        unsaved_values = self.unsaved_values
        for (key, session), value in zip(sessions.items(), values, strict=True):
            unsaved_values[key] = session.epoch.to_bytes(_EPOCH_BYTES) + value
            if session.last_stream_time < self.min_stream_time:
                self.min_stream_time = session.last_stream_time
        if self._sampled_count > _SIZE_SAMPLE_COUNT:
            self._sampled_bytes, self._sampled_count = self._sampled_bytes // 2, self._sampled_count // 2
        self._sampled_bytes += sum(map(len, values))
        self._sampled_count += len(values)

    def trim_cache(self, max_count: int) -> list[StoredSession]:
        if self._sampled_bytes > (nominal_bytes := self._sampled_count * NOMINAL_RECORD_BYTES):
            max_count = max_count * nominal_bytes // self._sampled_bytes
        keys = list(islice(self.cache, max(0, len(self.cache) - max_count)))
        self.uncached_count += len(keys)
        return list(map(self.cache.pop, keys))

    def iter_unsaved_changes(self) -> Iterator[tuple[bytes, bytes | None]]:
        key_prefix = self._key_prefix
        return ((key_prefix + key.encode(), value) for key, value in self.unsaved_values.items())

    def _read_uncached(self, key: str) -> StoredSession | None:
        if key in self.unsaved_values:
            value = self.unsaved_values[key]
        else:
            value = self._database.read_value(self._key_prefix + key.encode())
        return None if value is None else self._decode_value(value)

    def _decode_value(self, value: bytes) -> StoredSession:
        return decode_session(value[_EPOCH_BYTES:], self._session_class, int.from_bytes(value[:_EPOCH_BYTES]))

"""Where one partition keeps its sessions or profiles, and what it stores with each."""

from collections.abc import Callable, Iterable, Iterator, MutableMapping
from itertools import batched, islice, takewhile
from typing import Any, ClassVar

from nextpick.sessions.session import MAX_PROFILE_EVENTS, Session

PROFILE_KEY_PREFIX = "\0\0"  # no id contains NUL, so no session key starts with this
SCAN_BATCH_SIZE = 500


def get_profile_key(user_id: str | None) -> str:
    return f"{PROFILE_KEY_PREFIX}{user_id}"


def parse_user_id(key: str) -> str | None:
    """Return the user id in the key of a profile or of a session without a session id, and None for other keys."""
    return key.lstrip("\0") if key.startswith("\0") else None


class StoredSession(Session, gc=False):
    # The last offset applied from each source, flattened as (source_id, offset, source_id, offset, ...).
    last_applied_offsets: tuple[int, ...] = ()
    last_stream_time: float = 0  # of its partition, at the checkpoint after its last event
    epoch: int = 0  # of its changelog record, or 0 if it has none

    def advance_offset(self, source_id: int, offset: int) -> bool:
        """Record `offset` as applied. Return False, and change nothing, if it is a replay."""
        offsets = self.last_applied_offsets
        index = 0
        while index < len(offsets) and offsets[index] != source_id:
            index += 2
        if index < len(offsets) and offset <= offsets[index + 1]:
            return False
        if index == 0 and len(offsets) <= 2:
            self.last_applied_offsets = source_id, offset
        else:
            self.last_applied_offsets = source_id, offset, *offsets[:index], *offsets[index + 2 :]
        return True


class StoredProfile(StoredSession, gc=False):
    capacity: ClassVar[int] = MAX_PROFILE_EVENTS


type SessionEntry = tuple[str, StoredSession]


class SessionStore(MutableMapping[str, StoredSession]):
    """Sessions or profiles by key, all in memory. A subclass can keep some of them outside `cache`.

    Callers modify a session in place, so they look it up with `get`, which leaves it in `cache`. The other lookups
    return a copy of an uncached session. Only a key that `get` has just looked up may be assigned.
    """

    def __init__(self) -> None:
        self.cache: dict[str, StoredSession] = {}  # least recently checkpointed first
        self.uncached_count = 0
        # Set until a scan has applied the latest erasures. It deletes an erased session, and returns whether it did.
        self.delete_if_erased: Callable[[str, StoredSession], bool] | None = None

    def get(self, key: str, default: Any = None) -> Any:
        """This is called for each event. While every session is cached, a new key costs no further lookup."""
        if (session := self.cache.get(key)) is None:
            if not self.uncached_count or (session := self._read_uncached(key)) is None:
                return default
            self.cache[key] = session
            self.uncached_count -= 1
        return default if self.delete_if_erased and self.delete_if_erased(key, session) else session

    def __getitem__(self, key: str) -> StoredSession:
        session = self._peek_session(key)
        if session is None or (self.delete_if_erased and self.delete_if_erased(key, session)):
            raise KeyError(key)
        return session

    def __setitem__(self, key: str, session: StoredSession) -> None:
        self.cache[key] = session

    def __delitem__(self, key: str) -> None:
        """Delete `key`, which must exist."""
        if self.cache.pop(key, None) is None:
            self.uncached_count -= 1

    def __iter__(self) -> Iterator[str]:
        return (key for entries in self.scan_entries() for key, _ in entries)

    def __len__(self) -> int:
        return len(self.cache) + self.uncached_count

    def scan_entries(self) -> Iterator[list[SessionEntry]]:
        """Yield the entries in batches of at most SCAN_BATCH_SIZE, erased or not.

        The store may change between batches. An entry that is assigned or passed to `get` meanwhile may be missed.
        """
        return self._scan_keys(list(self.cache))

    def list_recent_entries(self, count: int) -> list[SessionEntry]:
        """Return at most `count` cached entries, most recently used first."""
        return [entry for entry in list(islice(reversed(self.cache.items()), count)) if entry[0] in self]

    def list_idle_entries(self, min_stream_time: float, max_count: int) -> list[SessionEntry]:
        """Return at most `max_count` cached entries whose `last_stream_time` is below `min_stream_time`."""
        idle_entries = takewhile(lambda entry: entry[1].last_stream_time < min_stream_time, self.cache.items())
        return list(islice(idle_entries, max_count))

    def sort_by_stream_time(self) -> None:
        """Rebuild the order of use from `last_stream_time`, after sessions were inserted in another order."""
        entries = sorted(self.cache.items(), key=lambda entry: entry[1].last_stream_time)
        self.cache.clear()
        self.cache.update(entries)

    def record_changes(self, sessions: dict[str, StoredSession], values: list[bytes]) -> None:
        """Make `sessions` the most recently used. `values` are their changelog values, in the same order."""
        cache = self.cache
        for key in sessions:
            del cache[key]
        cache.update(sessions)

    def trim_cache(self, max_count: int) -> list[StoredSession]:
        """Remove and return the least recently used sessions beyond `max_count`, if they can be read again."""
        return []

    def _read_uncached(self, key: str) -> StoredSession | None:
        return None

    def _peek_session(self, key: str) -> StoredSession | None:
        return self.cache.get(key) or (self._read_uncached(key) if self.uncached_count else None)

    def _scan_keys(self, keys: Iterable[str]) -> Iterator[list[SessionEntry]]:
        for batch in batched(keys, SCAN_BATCH_SIZE, strict=False):
            yield [(key, session) for key in batch if (session := self._peek_session(key))]

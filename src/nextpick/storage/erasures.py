"""The erasure log: keyed hashes of erased users and sessions, each with the time up to which it applies."""

import logging
import secrets
import time
from collections.abc import Collection
from hashlib import blake2b
from itertools import islice
from math import fsum, inf
from typing import Literal, NamedTuple

import msgspec

from nextpick.features.pseudonyms import hash_user_id
from nextpick.records.metadata import Metadata
from nextpick.storage.commit_log import CommitLog
from nextpick.storage.object_store import CorruptDataError, ObjectStore, StoreError
from nextpick.storage.pseudonym_key import KEY_BYTES, load_or_create_key

log = logging.getLogger(__name__)

ERASURE_FORMAT = 1
HASH_KEY_PATH = "erasures/key"

IdType = Literal["user", "session"]


class Erasure(msgspec.Struct, kw_only=True, frozen=True):
    """One log entry. A hash encodes its id type, so either field may hold hashes of users and of sessions."""

    format: int = ERASURE_FORMAT
    cutoff: float
    first_hash: str = msgspec.field(name="user")
    other_hashes: tuple[str, ...] = msgspec.field(name="sessions")
    pseudonyms: tuple[int, ...] | None = None  # The users' ids in releases. Version 0.1.0 did not record them.
    matched: bool = True  # False if `forget` found no data under these ids.
    key: bytes | None = None  # The hash key, if it differs from the store's because the store was restored.

    @property
    def hashes(self) -> tuple[str, ...]:
        return self.first_hash, *self.other_hashes


class _LatestErasure(NamedTuple):
    number: int
    cutoff: float


class ErasureLog:
    """Every erasure that `refresh` has read. One thread may call `refresh` while others call `get_cutoff`.

    Restoring the store from a backup truncates the log, and later erasures reuse its entry numbers. This object
    keeps the erasures that were lost and appends them again, so `count` never decreases.
    """

    def __init__(self, store: ObjectStore | None = None) -> None:
        """Without a `store`, the log is empty and supports only lookups."""
        if store:
            self._store, self._log = store, CommitLog(store, "erasures/log", Erasure, ERASURE_FORMAT)
        self.count = 0
        self._keys: tuple[bytes, ...] = ()
        self._latest_by_hash: dict[str, _LatestErasure] = {}
        self._matched_hashes: set[str] = set()
        # Both map an entry, with its `key` filled in, to its erasure number.
        self._known_entries: dict[Erasure, int] = {}
        self._lost_entries: dict[Erasure, int] = {}
        self._lost_hashes: frozenset[str] = frozenset()
        self._log_length = 0
        self._last_entry: Erasure | None = None

    def refresh(self) -> None:
        """Read new log entries, and append the known erasures that a restore has removed from the log."""
        if self._last_entry is not None and self._log.read_entry(self._log_length) != self._last_entry:
            log.warning("Entry %d of the erasure log is missing or changed; reading the log again", self._log_length)
            self._lost_entries = self._known_entries.copy()
            self._lost_hashes = frozenset(self._latest_by_hash)
            self._log_length, self._last_entry = 0, None
        self._read_new_entries()
        if self._lost_hashes:
            self._append_lost_entries()

    def add_erasure(
        self, user_ids: Collection[str], session_ids: Collection[str] = (), *, matched: bool = True
    ) -> None:
        """Append one erasure of `user_ids` and `session_ids`, with the current time as its cutoff."""
        if isinstance(user_ids, str):  # It would erase one user for each character.
            raise TypeError("user_ids is a str; expected a collection of user ids.")
        self.refresh()
        key = self._ensure_key(secrets.token_bytes(KEY_BYTES))
        first_hash, *other_hashes = (
            *sorted(_hash_id(user_id, "user", key) for user_id in user_ids),
            *sorted(_hash_id(session_id, "session", key) for session_id in session_ids),
        )
        pseudonym_key = load_or_create_key(self._store)
        erasure = Erasure(
            cutoff=time.time(),
            first_hash=first_hash,
            other_hashes=tuple(other_hashes),
            pseudonyms=tuple(sorted(hash_user_id(user_id, pseudonym_key) for user_id in user_ids)),
            matched=matched,
        )
        while not self._log.append_entry(self._log_length + 1, erasure):
            self.refresh()
        self.refresh()

    def get_cutoff(self, user_id: str | None, session_id: str | None = None, after: int = 0) -> float:
        """Return the time up to which erasures numbered above `after` cover these ids, or -inf if none does.

        A session's erasure covers only its anonymous events, since another account may have used the device.
        """
        cutoff = -inf
        if self.count > after:
            for key in self._keys:
                id_hash = _hash_id(user_id, "user", key) if user_id else _hash_id(session_id or "", "session", key)
                latest = self._latest_by_hash.get(id_hash)
                # An erasure that is missing from the log has no number that `after` could include.
                if latest and (latest.number > after or id_hash in self._lost_hashes):
                    cutoff = max(cutoff, latest.cutoff)
        return cutoff

    def compute_fingerprint(self, count: int) -> tuple[int, float]:
        """Identify the first `count` erasures across processes, whose numbers differ once the store is restored."""
        cutoffs = [entry.cutoff for entry in islice(self._known_entries.copy(), min(count, self.count))]
        return len(cutoffs), fsum(cutoffs)

    def get_pseudonyms(self, after: int) -> tuple[set[int], bool]:
        """Return the pseudonyms of users in erasures numbered above `after`, and whether each such entry has them."""
        recorded = [entry.pseudonyms for entry, number in self._known_entries.copy().items() if number > after]
        return {pseudonym for pseudonyms in recorded for pseudonym in pseudonyms or ()}, None not in recorded

    def has_matched(self, identifier: str, id_type: IdType) -> bool:
        """Return whether an earlier erasure found data under `identifier`."""
        return any(_hash_id(identifier, id_type, key) in self._matched_hashes for key in self._keys)

    def drop_erased_users(self, users: dict[str, Metadata]) -> dict[str, Metadata]:
        """Remove erased users from `users` and its friend lists. Metadata has no timestamp, so no cutoff applies."""
        if not self.count:
            return users
        return {
            user_id: user | {"friends": [friend for friend in user.get("friends", ()) if self.get_cutoff(friend) < 0]}
            for user_id, user in users.items()
            if self.get_cutoff(user_id) < 0
        }

    def _read_new_entries(self) -> None:
        store_key = b""
        for stored_entry in self._log.read_entries_after(self._log_length):
            store_key = store_key or self._read_key()
            self._index_entry(stored_entry, stored_entry.key or store_key, self._log_length + 1)
            self._log_length, self._last_entry = self._log_length + 1, stored_entry

    def _index_entry(self, stored_entry: Erasure, key: bytes, entry_number: int) -> None:
        entry = msgspec.structs.replace(stored_entry, key=key)
        # After a restore, a new erasure must still be numbered above all that callers have applied.
        entry_number = max(entry_number, self._known_entries.get(entry, self.count + 1))
        self._known_entries[entry] = entry_number
        self._lost_entries.pop(entry, None)
        if key not in self._keys:
            self._keys += (key,)
        for id_hash in entry.hashes:
            number, cutoff = self._latest_by_hash.get(id_hash, (0, -inf))
            self._latest_by_hash[id_hash] = _LatestErasure(max(number, entry_number), max(cutoff, entry.cutoff))
        if entry.matched:
            self._matched_hashes.update(entry.hashes)
        # `count` is updated last, because other threads treat a new value as the signal that the entry is indexed.
        self.count = len(self._known_entries)

    def _append_lost_entries(self) -> None:
        self._lost_hashes = frozenset(id_hash for entry in self._lost_entries for id_hash in entry.hashes)
        try:
            # A write would create the root directory, which may be missing because a restore is in progress.
            if self._lost_entries and not self._store.exists():
                raise StoreError("The store does not exist.")
            while self._lost_entries:
                entry = next(iter(self._lost_entries))
                assert entry.key is not None
                if self._ensure_key(entry.key) == entry.key:
                    entry = msgspec.structs.replace(entry, key=None)
                self._log.append_entry(self._log_length + 1, entry)
                self._read_new_entries()
        except StoreError as error:
            raise StoreError(
                f"The erasure log has lost {len(self._lost_entries)} entries, which cannot be appended again. They "
                f"apply in this process until it exits; grant it write access to erasures/ in the store. {error}"
            ) from error
        self._lost_hashes = frozenset()

    def _ensure_key(self, default_key: bytes) -> bytes:
        """Return the store's key, which becomes `default_key` if the store has neither a key nor erasures."""
        if not self._log_length:
            self._store.create_file(HASH_KEY_PATH, default_key)
        return self._read_key()

    def _read_key(self) -> bytes:
        if not (key := self._store.read_file(HASH_KEY_PATH)):
            raise CorruptDataError(
                f"The store has erasures but not their key, {HASH_KEY_PATH}, so they cannot be applied. Restore it."
            )
        return key


def _hash_id(identifier: str, id_type: IdType, key: bytes) -> str:
    return blake2b(identifier.encode(), digest_size=16, key=key, person=id_type.encode()).hexdigest()

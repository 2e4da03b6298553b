"""The items that each user has bought or rejected, across sessions and devices.

The state is a set of immutable entries, so it does not depend on the order in which they arrive, or on how often.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import batched, chain, islice
from math import inf
from operator import attrgetter
from typing import Literal, get_args

import msgspec
from msgspec.structs import replace

from nextpick.config.event_types import EventTypes
from nextpick.config.settings import Settings
from nextpick.records.events import EpochSeconds, Id

MAX_ENTRIES_PER_USER = 1000  # the newest are kept
USER_BATCH_SIZE = 1000  # users that are packed, or checked for erasures, at once

Reason = Literal["purchase", "negative_type", "low_rating", "positive_feedback", "high_rating"]
# An entry with one of these reasons withholds nothing. It cancels its item's earlier entries that have the other.
CANCELLED_REASONS: dict[Reason, Reason] = {"positive_feedback": "negative_type", "high_rating": "low_rating"}

type VariantSelector = Callable[[str, Collection[str]], list[str]]  # see `ItemGroups.select_variants`

_get_age_order = attrgetter("timestamp", "item_id", "reason")


class WithholdingEntry(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An event that changes what is withheld from a user. The field order is a stored format."""

    user_id: Id
    item_id: Id
    reason: Reason
    timestamp: EpochSeconds


class _UserState(msgspec.Struct, gc=False):
    """Each dict maps an entry to the time at which Kafka received its event, or at which its file was imported."""

    entries: dict[WithholdingEntry, float] = {}
    imported_entries: dict[WithholdingEntry, float] | None = None
    # The cached result of `find_item_ids`, which holds from `valid_from` until before `valid_until`.
    item_ids: tuple[str, ...] = ()
    valid_from: float = inf
    valid_until: float = inf

    def iter_entries(self) -> Iterator[WithholdingEntry]:
        return chain(self.entries, self.imported_entries or ())


type _PackedEntry = tuple[str, Reason, float, float, bool]  # item id, reason, timestamp, arrival time, is imported
_decode_entries = msgspec.msgpack.Decoder(list[_PackedEntry]).decode


def _pack_user(user: _UserState) -> bytes:
    return msgspec.msgpack.encode(
        [
            (entry.item_id, entry.reason, entry.timestamp, arrival_time, entries is not user.entries)
            for entries in (user.entries, user.imported_entries or {})
            for entry, arrival_time in entries.items()
        ]
    )


def _unpack_user(user_id: str, packed: bytes) -> _UserState:
    entries: dict[bool, dict[WithholdingEntry, float]] = {False: {}, True: {}}
    for item_id, reason, timestamp, arrival_time, is_imported in _decode_entries(packed):
        entries[is_imported][WithholdingEntry(user_id, item_id, reason, timestamp)] = arrival_time
    return _UserState(entries[False], entries[True] or None)


def get_withholding_durations(settings: Settings) -> dict[Reason, float]:
    """Return the seconds for which an entry applies, by reason. They are all 0 if no feed withholds items."""
    if all((feed.exclude or settings.exclude) == "none" for feed in settings.get_served_feeds().values()):
        return dict.fromkeys(get_args(Reason), 0)
    durations = dict.fromkeys(get_args(Reason), float(settings.profile_timeout))
    return durations | {"purchase": float(settings.purchase_cooldown)}


def list_reasons(event_types: EventTypes, event_type: str, rating: float | None) -> tuple[Reason, ...]:
    """Return the reason of each entry that an event gives. A plain view gives none."""
    meaning = event_types.get_meaning(event_type)
    if meaning.polarity != "positive":
        return ("negative_type",) if meaning.polarity == "negative" else ()
    reasons: tuple[Reason, ...] = ("purchase",) if meaning.is_purchase else ()
    if rating is None:
        return (*reasons, "positive_feedback") if meaning.is_feedback else reasons
    if event_types.classify_event(event_type, rating) == "negative":
        return *reasons, "low_rating"
    return *reasons, "positive_feedback", "high_rating"


class WithheldItems:
    """Every user's entries. `get_erasure_cutoff` returns the time up to which a user's events are erased."""

    def __init__(
        self,
        durations: dict[Reason, float],
        get_erasure_cutoff: Callable[[str], float] = lambda user_id: -inf,
        max_unpacked_users: float = inf,
    ) -> None:
        """Users beyond `max_unpacked_users` take under a third of the memory, but lookups are then not thread-safe."""
        self._max_unpacked_users = max_unpacked_users
        self.durations, self._get_erasure_cutoff = durations, get_erasure_cutoff
        self._users: dict[str, _UserState] = {}
        self._packed_users: dict[str, bytes] = {}  # erasures apply to these when they are unpacked
        self._imported_user_ids: list[str] = []
        self._changes: dict[WithholdingEntry, float | None] = {}

    def find_item_ids(self, user_id: str, now: float) -> tuple[str, ...]:
        """Return the ids of the items that are withheld from `user_id` at the event time `now`."""
        if (user := self._find_user(user_id)) is None:
            return ()
        if not user.valid_from <= now < user.valid_until:
            self._compute_item_ids(user, now)
        return user.item_ids

    def add_entry(
        self, entry: WithholdingEntry, arrival_time: float, select_variants: VariantSelector | None = None
    ) -> None:
        """Add `entry` as a change, unless it is known or can have no effect.

        With `select_variants`, a cancellation is added for each sibling of its item that has an entry to cancel.
        """
        if not self.durations[entry.reason]:
            return
        user, entries = self._find_user(entry.user_id), [entry]
        if entry.reason in CANCELLED_REASONS:
            if not user:
                return
            if select_variants:
                item_ids = select_variants(entry.item_id, {each.item_id for each in user.iter_entries()})
                entries = [replace(entry, item_id=item_id) for item_id in item_ids]
            entries = [each for each in entries if _cancels_entry(user, each)]
        for each in entries:
            if not (user and each in user.entries):
                self._changes[each] = arrival_time
                self._insert_entry(each, arrival_time)

    def restore_entry(self, entry: WithholdingEntry, arrival_time: float | None) -> None:
        """Apply a change that some process has stored. An `arrival_time` of None deletes `entry`."""
        user = self._find_user(entry.user_id)
        if arrival_time is None:
            if self._changes.get(entry, 0) is None:
                del self._changes[entry]
            if user and entry in user.entries:
                self._remove_entry(user, entry)
        elif not (user and entry in user.entries):
            self._insert_entry(entry, arrival_time)

    def drain_changes(self) -> dict[WithholdingEntry, float | None]:
        """Return the entries to store since the last call, each with its arrival time, or None if it is deleted."""
        changes, self._changes = self._changes, {}
        return changes

    def replace_imported_entries(self, entries: Iterable[tuple[WithholdingEntry, float]]) -> None:
        """Replace the entries from imported files. The history stores those, so they are never a change."""
        for user_id in self._imported_user_ids:
            if user := self._find_user(user_id):
                user.imported_entries, user.valid_from = None, inf
                self._drop_user_if_empty(user_id, user)
        self._imported_user_ids = []
        for entry, arrival_time in entries:
            if not _is_erased(entry, arrival_time, self._get_erasure_cutoff(entry.user_id)):
                user = self._ensure_user(entry.user_id)
                if not user.imported_entries:
                    user.imported_entries = {}
                    self._imported_user_ids.append(entry.user_id)
                user.valid_from = inf
                user.imported_entries[entry] = arrival_time

    def list_user_ids(self) -> list[str]:
        return [*self._users, *self._packed_users]

    def list_entries(self) -> list[tuple[WithholdingEntry, float]]:
        """Return the entries that are not imported, each with its arrival time."""
        users = filter(None, map(self._find_user, self.list_user_ids()))
        return [pair for user in users for pair in user.entries.items()]

    def delete_erased_entries(self) -> None:
        """Make every lookup reflect the erasures. A packed user's entries stay until `scan_packed_users`."""
        for user_id in list(self._users):
            self._apply_erasure(user_id)

    def scan_packed_users(self) -> Iterator[None]:
        """Delete the erased entries of the packed users. It yields after each batch of work."""
        for user_ids in batched(list(self._packed_users), USER_BATCH_SIZE, strict=False):
            for user_id in user_ids:
                if self._get_erasure_cutoff(user_id) > 0:
                    self._find_user(user_id)
            yield

    def delete_expired_entries(self, user_ids: Iterable[str], watermark: float) -> None:
        """Delete the entries of `user_ids` that arrived more than their duration before `watermark`.

        The arrival time decides, so that a replay of old events keeps its entries while it runs.
        """

        def is_expired(reason: Reason, arrival_time: float) -> bool:
            return arrival_time + self.durations[reason] < watermark

        for user_id in user_ids:
            packed = self._packed_users.get(user_id)
            if packed is None or any(is_expired(reason, time) for _, reason, _, time, _ in _decode_entries(packed)):
                self._delete_entries(user_id, lambda entry, time: is_expired(entry.reason, time))

    def _find_user(self, user_id: str) -> _UserState | None:
        if user_id in self._packed_users:
            self._add_user(user_id, _unpack_user(user_id, self._packed_users.pop(user_id)))
            self._apply_erasure(user_id)
        return self._users.get(user_id)

    def _ensure_user(self, user_id: str) -> _UserState:
        return self._find_user(user_id) or self._add_user(user_id, _UserState())

    def _add_user(self, user_id: str, user: _UserState) -> _UserState:
        if len(self._users) >= self._max_unpacked_users:
            for oldest_id in list(islice(self._users, USER_BATCH_SIZE)):
                self._packed_users[oldest_id] = _pack_user(self._users.pop(oldest_id))
        self._users[user_id] = user
        return user

    def _apply_erasure(self, user_id: str) -> None:
        if (cutoff := self._get_erasure_cutoff(user_id)) > 0:
            self._delete_entries(user_id, lambda entry, time: _is_erased(entry, time, cutoff))

    def _insert_entry(self, entry: WithholdingEntry, arrival_time: float) -> None:
        if _is_erased(entry, arrival_time, self._get_erasure_cutoff(entry.user_id)):
            self._changes[entry] = None
            return
        user = self._ensure_user(entry.user_id)
        user.entries[entry] = arrival_time
        if entry.reason == "purchase" and (cooldown := self.durations["purchase"]):
            # Nothing cancels a purchase, so the cached result only grows.
            user.valid_until = min(user.valid_until, entry.timestamp + cooldown)
            if entry.item_id not in user.item_ids:
                user.item_ids += (entry.item_id,)
        else:
            user.valid_from = inf
        if len(user.entries) > MAX_ENTRIES_PER_USER:
            oldest_entry = min(user.entries, key=_get_age_order)
            self._changes[oldest_entry] = None
            self._remove_entry(user, oldest_entry)

    def _delete_entries(self, user_id: str, should_delete: Callable[..., bool]) -> None:
        """Delete each entry of `user_id` for which `should_delete(entry, arrival_time)` is true."""
        if (user := self._find_user(user_id)) is None:
            return
        for entries in user.entries, user.imported_entries or {}:
            for entry in [entry for entry, arrival_time in entries.items() if should_delete(entry, arrival_time)]:
                del entries[entry]
                user.valid_from = inf
                if entries is user.entries:
                    self._changes[entry] = None
        self._drop_user_if_empty(user_id, user)

    def _remove_entry(self, user: _UserState, entry: WithholdingEntry) -> None:
        del user.entries[entry]
        user.valid_from = inf
        self._drop_user_if_empty(entry.user_id, user)

    def _drop_user_if_empty(self, user_id: str, user: _UserState) -> None:
        if not user.entries and not user.imported_entries:
            del self._users[user_id]

    def _compute_item_ids(self, user: _UserState, now: float) -> None:
        cancellation_times: dict[tuple[str, Reason], float] = {}
        active_entries, valid_from, valid_until = [], -inf, inf
        for entry in user.iter_entries():
            if entry.reason in CANCELLED_REASONS:
                key = entry.item_id, CANCELLED_REASONS[entry.reason]
                cancellation_times[key] = max(entry.timestamp, cancellation_times.get(key, -inf))
            elif not (duration := self.durations[entry.reason]):
                continue
            elif now < (end_time := entry.timestamp + duration):
                active_entries.append(entry)
                if end_time < valid_until:
                    valid_until = end_time
            elif end_time > valid_from:
                valid_from = end_time
        item_ids = {
            entry.item_id: None
            for entry in active_entries
            if not cancellation_times or entry.timestamp > cancellation_times.get((entry.item_id, entry.reason), -inf)
        }
        user.item_ids, user.valid_from, user.valid_until = tuple(item_ids), valid_from, valid_until


def _cancels_entry(user: _UserState, cancellation: WithholdingEntry) -> bool:
    """Return whether `cancellation` has an entry to cancel that no other cancellation follows."""
    item_id, reasons = cancellation.item_id, (cancellation.reason, CANCELLED_REASONS[cancellation.reason])
    entries = [entry for entry in user.iter_entries() if entry.item_id == item_id and entry.reason in reasons]
    if not entries:
        return False
    latest = max(entries, key=lambda entry: (entry.timestamp, entry.reason in CANCELLED_REASONS))
    return latest.reason not in CANCELLED_REASONS


def _is_erased(entry: WithholdingEntry, arrival_time: float, cutoff: float) -> bool:
    return min(entry.timestamp, arrival_time) <= cutoff

"""Deletes erased and expired events from the history's files."""

import time
from collections.abc import Collection
from functools import partial
from posixpath import basename
from typing import NamedTuple

import polars as pl

from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.storage.erased_events import drop_erased_events
from nextpick.storage.history import History, retry_if_part_replaced
from nextpick.storage.impressions import ImpressionHistory
from nextpick.storage.object_names import is_abandoned


class ErasureResult(NamedTuple):
    event_count: int
    session_count: int
    impression_count: int = 0


def erase_ids(history: History, user_ids: Collection[str], session_ids: Collection[str] = ()) -> ErasureResult:
    """Record one erasure of `user_ids`, their sessions and `session_ids`, and rewrite the parts that it affects.

    Raises `StoreError` if a file cannot be deleted.
    """
    identities = find_identities(history, unique_user_ids := set(user_ids))
    linked_session_ids = {session_id for user_id, session_id in identities if session_id and user_id in unique_user_ids}
    erased_session_ids = linked_session_ids.union(session_ids)
    if user_ids or erased_session_ids:
        history.erasures.add_erasure(user_ids, erased_session_ids)
    event_count = _delete_erased_events(history)
    return ErasureResult(event_count, len(erased_session_ids), _delete_erased_events(ImpressionHistory(history.store)))


def find_identities(history: History, ids: Collection[str]) -> set[tuple[str | None, str | None]]:
    """Return the (user_id, session_id) pairs of the stored events and impressions that have either in `ids`."""
    return _find_stored_identities(history, ids) | _find_stored_identities(ImpressionHistory(history.store), ids)


@retry_if_part_replaced
def _find_stored_identities(history: History, ids: Collection[str]) -> set[tuple[str | None, str | None]]:
    history.refresh()
    is_match = pl.col("user_id").is_in(list(ids)) | pl.col("session_id").is_in(list(ids))
    contents = (history.read_part_file(part) for part in history.state.parts.values() if ids)
    frames = (pl.read_parquet(content, columns=["user_id", "session_id"]).filter(is_match) for content in contents)
    return {pair for frame in frames for pair in frame.select("user_id", "session_id").unique().iter_rows()}


@retry_if_part_replaced
def expire_events(history: History, retention_seconds: float) -> None:
    """Delete events older than `retention_seconds`, erased events, and the unreferenced files of crashed writers."""
    history.refresh()
    if history.state.parts and history.has_pending_erasures:
        _delete_erased_events(history)
    cutoff, parts = time.time() - retention_seconds, list(history.state.parts.values())
    partly_expired_parts = [part for part in parts if part.start_time < cutoff <= part.end_time]
    entry = history.rewrite_parts(partly_expired_parts, lambda events: events.filter(cutoff <= EFFECTIVE_TIME))
    entry.removed_part_names += [part.name for part in parts if part.end_time < cutoff]
    if entry.removed_part_names:
        history.commit_entry(entry)
    unreferenced_names = history.files.list_unreferenced_files(history.state.parts)
    history.files.discard_files(name for name in unreferenced_names if is_abandoned(basename(name)))


@retry_if_part_replaced
def _delete_erased_events(history: History) -> int:
    while True:
        history.refresh()
        # A crash or a denied delete leaves unreferenced files. If one of these is instead another writer's work in
        # progress, that writer has missed an erasure, and the commit below makes it start again.
        unreferenced_names = history.files.list_unreferenced_files(history.state.parts)
        obsolete_names = [name for name in unreferenced_names if _contains_erased_events(history, name)]
        erasure_count, filter_events = history.erasures.count, partial(drop_erased_events, erasures=history.erasures)
        entry = history.rewrite_parts(history.state.parts.values(), filter_events)
        entry.erasure_count = erasure_count
        removed_count = history.state.count_removed_events(entry)
        # `commit_entry` only logs a failed delete, whereas an erasure must report it.
        if history.log.append_entry(entry):
            for name in entry.removed_part_names + obsolete_names:
                history.files.delete_file(name)
            history.refresh()
            return removed_count
        history.files.discard_parts(entry.added_parts)


def _contains_erased_events(history: History, name: str) -> bool:
    try:
        events = history.files.read_events(name) if name.endswith(".parquet") else None
    except pl.exceptions.PolarsError:
        return False  # The file may be partly written. If its writer has crashed, `expire_events` deletes it.
    return events is not None and drop_erased_events(events, history.erasures).height < events.height

"""Finds the purchases and negative events in the history's imports. A worker runs this module as a child process.

It reads the pickled arguments of `read_imported_entries` from standard input, and writes the result as msgpack.
"""

import pickle
import sys
import time
from collections.abc import Iterator

import msgspec
import polars as pl

from nextpick.config.event_types import EventTypes
from nextpick.data.event_files import EFFECTIVE_TIME
from nextpick.sessions.withheld_items import Reason, WithheldItems, WithholdingEntry, list_reasons
from nextpick.storage.erased_events import drop_erased_events
from nextpick.storage.history import History, retry_if_part_replaced
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.user_activity import fill_user_ids, select_feedback_rows

_COLUMNS = "user_id", "session_id", "item_id", "event_type", "rating"


@retry_if_part_replaced
def read_imported_entries(
    store_url: str, event_types: EventTypes, durations: dict[Reason, float], session_timeout: float
) -> list[tuple[WithholdingEntry, float]]:
    """Return the imported entries that have not expired, each with its event's time. One part is in memory at once."""
    (history := History(ObjectStore(store_url))).refresh()
    now = time.time()
    start_time = now - max(durations.values())
    frames = [select_feedback_rows(events, event_types) for events in _iter_imported_events(history, start_time)]
    if not frames:
        return []
    feedback = pl.concat(frames)
    # Whose an anonymous event is depends on the other events of its session.
    if len(session_ids := feedback.filter(pl.col("user_id").is_null())["session_id"].unique()):
        is_in_session = pl.col("session_id").is_in(session_ids.implode()).fill_null(False)
        sessions = pl.concat(events.filter(is_in_session) for events in _iter_imported_events(history, start_time))
        linked_feedback = select_feedback_rows(fill_user_ids(sessions, session_timeout), event_types)
        feedback = pl.concat([feedback.filter(~is_in_session), linked_feedback])
    items = WithheldItems(durations)
    rows = feedback.drop_nulls("user_id").sort("time", maintain_order=True).iter_rows()
    for user_id, _, item_id, event_type, rating, event_time in rows:
        for reason in list_reasons(event_types, event_type, rating):
            if event_time + durations[reason] > now:
                items.add_entry(WithholdingEntry(user_id, item_id, reason, event_time), event_time)
    return items.list_entries()


def _iter_imported_events(history: History, start_time: float) -> Iterator[pl.DataFrame]:
    """Yield the imported events after `start_time`. One without a timestamp has the time of its import."""
    entry_numbers = [record.entry_number for record in history.state.imports.values()]
    for part in list(history.state.parts.values()):
        if part.end_time > start_time and any(map(part.spans_entry, entry_numbers)):
            events = history.read_part(part).filter(pl.col("entry").is_in(entry_numbers), start_time < EFFECTIVE_TIME)
            if history.has_pending_erasures:
                events = drop_erased_events(events, history.erasures)
            yield events.select(*_COLUMNS, time=EFFECTIVE_TIME)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.msgpack.encode(read_imported_entries(*pickle.load(sys.stdin.buffer))))

"""Builds and reads event histories."""

import time

import polars as pl

from nextpick.data.event_files import EventFile
from nextpick.storage.history import History
from nextpick.storage.history_log import HistoryEntry
from nextpick.storage.history_parts import PARTS_DIRECTORY
from nextpick.storage.object_store import ObjectStore
from tests.support.synthetic_events import START_TIME, build_event_frame

DAY_SECONDS = 86400

# The user `erased` has two sessions, and shares the first with another account.
SHARED_DEVICE_CSV = """session_id,user_id,item_id
shared,,anonymous
shared,erased,logged in
shared,other,second account
private,erased,private session
unrelated,,unrelated session
"""


def open_history(store):
    """Return the refreshed history of `store`, which is an `ObjectStore`, a path or a URL."""
    history = History(store if isinstance(store, ObjectStore) else ObjectStore(str(store)))
    history.refresh()
    return history


def make_events(indices, interval_seconds=1, start_time=START_TIME, **fields):
    """Return an event of the item `i<index>` for each index, two to a session."""
    return [
        {"session_id": f"s{index // 2}", "item_id": f"i{index}", "timestamp": start_time + interval_seconds * index}
        | fields
        for index in indices
    ]


def write_event_file(path, events):
    pl.DataFrame(list(events)).write_csv(path)
    return EventFile(path)


def commit_rows(history, rows):
    return history.commit_events(build_event_frame(rows))


def commit_current_event(history):
    commit_rows(
        history, [{"session_id": "new", "item_id": "new", "timestamp": time.time(), "arrived": time.time() + 1}]
    )


def commit_parts(history, indices):
    """Commit one part for each index, with one event of the user `u<index>`."""
    for index in indices:
        events = build_event_frame(make_events([index], user_id=f"u{index}"))
        assert history.commit_events(events, HistoryEntry(offsets={"topic@0:0": index + 1}))


def read_item_ids(store):
    """Return the sorted item ids of the distinct events."""
    return sorted(open_history(store).read_events()["item_id"])


def read_stored_item_ids(store, **options):
    """Like `read_item_ids`, but with duplicates, so that an event that was stored twice is detected."""
    return sorted(open_history(store).read_stored_events(**options)["item_id"])


def read_entry_numbers(history):
    """Return the number of the entry that added each item id."""
    return dict(history.read_events().select("item_id", "entry").rows())


def read_user_ids_from_files(store):
    """Return the user ids in all part files, whether or not the log references them."""
    contents = (store.read_file(f"{PARTS_DIRECTORY}/{name}") for name in store.list_directory(PARTS_DIRECTORY))
    return sorted(user_id for content in contents for user_id in pl.read_parquet(content)["user_id"])

"""Which imported events withhold an item from a user."""

import time

import pytest

from nextpick.config.settings import Settings
from nextpick.sessions.withheld_items import WithheldItems, get_withholding_durations
from nextpick.storage.history_deletion import erase_ids
from nextpick.storage.history_imports import import_file, remove_import
from nextpick.storage.imported_withholdings import read_imported_entries
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.worker.tasks.import_follower import ImportFollower
from tests.support.event_history import DAY_SECONDS, open_history, write_event_file

DURATIONS = get_withholding_durations(Settings())
FIELDS = "session_id", "user_id", "item_id", "event_type"


def import_events(tmp_path, rows):
    """Import `rows`, each of which has `FIELDS` and then its age in days, and return the history."""
    now, history = time.time(), open_history(tmp_path / "store")
    events = [dict(zip(FIELDS, row, strict=True), timestamp=int(now - age * DAY_SECONDS)) for *row, age in rows]
    import_file(history, write_event_file(tmp_path / "events.csv", events))
    return history


def find_withheld_items(tmp_path):
    items, event_types = WithheldItems(DURATIONS), Settings().create_event_types()
    items.replace_imported_entries(read_imported_entries(str(tmp_path / "store"), event_types, DURATIONS, 1800))
    return set(items.find_item_ids("u", time.time()))


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [("s", "u", "old", "purchase", 31), ("s", "u", "new", "transaction", 29), ("s", "u", "x", "view", 1)],
            {"new"},
        ),
        ([("s", "u", "a", "dislike", 40), ("s", "u", "b", "remove", 2), ("s", "u", "b", "cart", 1)], {"a"}),
        ([("s", None, "a", "purchase", 1.01), ("s", "u", "x", "view", 1)], {"a"}),
        ([("s", None, "a", "purchase", 2), ("s", "u", "x", "view", 1)], set()),
        ([("s", "other", "x", "view", 1.01), ("s", None, "a", "purchase", 1.005), ("s", "u", "x", "view", 1)], set()),
    ],
    ids=["cooldown", "negative events", "login", "login after timeout", "second account"],
)
def test_imported_events_withhold_items(tmp_path, rows, expected):
    import_events(tmp_path, rows)
    assert find_withheld_items(tmp_path) == expected


def test_erased_user_has_no_imported_entries(tmp_path):
    erase_ids(import_events(tmp_path, [("s", "u", "a", "purchase", 1), ("t", "other", "a", "purchase", 1)]), ["u"])
    assert find_withheld_items(tmp_path) == set()


async def test_worker_follows_import_and_its_removal(tmp_path):
    history, items = import_events(tmp_path, [("s", "u", "a", "purchase", 1)]), WithheldItems(DURATIONS)
    settings = Settings(store=str(tmp_path / "store"))
    follower = ImportFollower(settings, ObjectStore(settings.store), items, lambda: None)
    await follower.refresh_entries()
    assert items.find_item_ids("u", time.time()) == ("a",)
    remove_import(history, next(iter(history.state.imports.values())).id)
    await follower.refresh_entries()
    assert items.find_item_ids("u", time.time()) == ()

import shutil
import time
from math import inf

import polars as pl
import pytest

from nextpick.data.event_files import EventFile
from nextpick.storage.history import MERGE_PART_COUNT, History
from nextpick.storage.history_deletion import erase_ids, expire_events
from nextpick.storage.history_imports import import_file
from nextpick.storage.history_parts import PARTS_DIRECTORY
from nextpick.storage.object_store import StoreError
from tests.support.event_history import (
    SHARED_DEVICE_CSV,
    commit_current_event,
    commit_parts,
    commit_rows,
    make_events,
    open_history,
    read_entry_numbers,
    read_item_ids,
    read_stored_item_ids,
    read_user_ids_from_files,
)
from tests.support.synthetic_events import START_TIME

RETAINED_ITEM_IDS = ["second account", "unrelated session"]


@pytest.fixture
def imported_history(history, tmp_path):
    (tmp_path / "events.csv").write_text(SHARED_DEVICE_CSV)
    import_file(history, EventFile(tmp_path / "events.csv"))
    return history


def test_erasure_removes_user_and_anonymous_events_of_linked_sessions(store, imported_history):
    assert erase_ids(imported_history, ["erased"]) == (3, 2, 0)
    assert read_item_ids(store) == RETAINED_ITEM_IDS


def test_stale_writer_cannot_commit_after_erasure(store, imported_history):
    stale_writer = open_history(store)
    erase_ids(imported_history, ["erased"])
    assert not commit_rows(stale_writer, [{"user_id": "erased", "item_id": "stale", "timestamp": START_TIME}])
    assert read_item_ids(store) == RETAINED_ITEM_IDS
    assert len(store.list_directory(PARTS_DIRECTORY)) == 1


def test_import_does_not_restore_erased_user(tmp_path, store, imported_history):
    erase_ids(imported_history, ["erased"])
    (path := tmp_path / "again.csv").write_text(SHARED_DEVICE_CSV.replace("private,erased", "new,,linked\nnew,erased"))
    import_file(History(store), EventFile(path))
    assert read_item_ids(store) == sorted(RETAINED_ITEM_IDS * 2)
    directory = tmp_path / "store"
    assert not [path for path in directory.rglob("*.json") if b"erased" in path.read_bytes()]
    assert not [path for path in directory.rglob("*.parquet") if "erased" in pl.read_parquet(path)["user_id"]]


def test_event_after_erasure_cutoff_is_stored(store, imported_history):
    writer = open_history(store)
    erase_ids(imported_history, ["erased"])
    writer.refresh()
    assert commit_rows(writer, [{"user_id": "erased", "item_id": "new", "timestamp": time.time() + 1}])
    assert "new" in read_item_ids(store)


def test_many_users_and_sessions_make_one_erasure(history):
    commit_parts(history, range(MERGE_PART_COUNT))
    commit_rows(history, make_events([100, 101, 102]))
    assert erase_ids(history, ["u0", "u5"], ["s50"]) == (4, 3, 0)
    assert history.erasures.count == 1
    assert read_entry_numbers(history) == {
        **{f"i{index}": index + 1 for index in range(MERGE_PART_COUNT) if index not in (0, 5)},
        "i102": MERGE_PART_COUNT + 2,
    }


def test_erasure_fails_on_denied_delete_and_retry_deletes_file(store, history, monkeypatch):
    commit_parts(history, range(2))

    def deny_delete(name):
        raise StoreError(f"Access denied to {name}")

    with monkeypatch.context() as patch, pytest.raises(StoreError, match="denied"):
        patch.setattr(store, "delete_path", deny_delete)
        erase_ids(history, ["u0"])
    erase_ids(History(store), ["u0"])
    assert read_user_ids_from_files(store) == ["u1"]


def test_erasure_deletes_temporary_file_of_killed_writer(tmp_path, history):
    commit_parts(history, [0])
    [part_path] = (tmp_path / "store" / PARTS_DIRECTORY).iterdir()
    (directory := part_path.parent / ".temporary").mkdir()
    shutil.copy(part_path, directory)
    (directory / "incomplete.parquet").write_bytes(part_path.read_bytes()[:100])
    erase_ids(history, ["u0"])
    assert [path.name for path in part_path.parent.rglob("*.parquet")] == ["incomplete.parquet"]


def test_pending_erasure_applies_to_reads(history):
    commit_parts(history, range(2))
    history.erasures.add_erasure(["u0"])
    assert history.read_events()["user_id"].to_list() == ["u1"]


def test_expiry_completes_pending_erasure(store, history):
    commit_parts(history, range(2))
    history.erasures.add_erasure(["u0"])
    expire_events(history, inf)
    assert read_user_ids_from_files(store) == ["u1"]


def test_expiry_deletes_old_events_from_files(tmp_path, store, history):
    for ages in [9000], [5000, 10]:
        commit_rows(history, ({"session_id": "s", "item_id": str(age), "timestamp": time.time() - age} for age in ages))
    expire_events(history, 3600)
    item_ids_in_files = pl.read_parquet(tmp_path / "store" / PARTS_DIRECTORY)["item_id"].to_list()
    assert item_ids_in_files == read_stored_item_ids(store) == ["10"]
    assert history.state.newest_entry == 2


def test_expiry_applies_to_merged_parts(history):
    commit_parts(history, range(MERGE_PART_COUNT - 1))
    commit_current_event(history)
    expire_events(history, 3600)
    assert read_entry_numbers(history) == {"new": MERGE_PART_COUNT}


def test_expiry_deletes_abandoned_temporary_file(tmp_path, history):
    (directory := tmp_path / "store" / PARTS_DIRECTORY / ".temporary").mkdir(parents=True)
    (directory / "20200101-000000-abcdef.parquet").write_bytes(b"incomplete")
    expire_events(history, inf)
    assert not list(directory.iterdir())

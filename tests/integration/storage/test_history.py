"""The history in a local directory and in S3."""

from nextpick.data import event_files
from nextpick.data.event_files import EventFile
from nextpick.storage.history import MERGE_PART_COUNT, History
from nextpick.storage.history_imports import import_file
from nextpick.storage.history_log import LOG_DIRECTORY
from nextpick.storage.history_parts import PARTS_DIRECTORY
from nextpick.storage.object_store import ObjectStore
from tests.support.event_history import (
    commit_parts,
    make_events,
    open_history,
    read_entry_numbers,
    read_stored_item_ids,
    write_event_file,
)


def test_second_import_of_same_content_changes_nothing(store_url, tmp_path, monkeypatch):
    monkeypatch.setattr(event_files, "CHUNK_ROWS", 2)
    store, file = ObjectStore(store_url), write_event_file(tmp_path / "events.csv", make_events([2, 0, 1]))
    assert import_file(History(store), file) == 3
    expected_names = store.list_directory(PARTS_DIRECTORY), store.list_directory(LOG_DIRECTORY)
    assert import_file(History(store), EventFile(file.path.rename(tmp_path / "renamed"))) == 0
    assert (store.list_directory(PARTS_DIRECTORY), store.list_directory(LOG_DIRECTORY)) == expected_names
    assert read_stored_item_ids(store) == ["i0", "i1", "i2"]


def test_merge_bounds_part_count_and_keeps_entry_numbers(store_url):
    history, expected = History(store := ObjectStore(store_url)), {}
    for index in range(MERGE_PART_COUNT + 2):
        expected[f"i{index}"] = history.state.entry_number + 1
        commit_parts(history, [index])
    assert len(store.list_directory(PARTS_DIRECTORY)) == 3
    assert read_entry_numbers(open_history(store)) == expected

import shutil

from nextpick.storage.history import MERGE_PART_COUNT, History
from nextpick.storage.history_deletion import erase_ids
from nextpick.storage.history_log import LOG_DIRECTORY, SNAPSHOT_INTERVAL
from tests.support.event_history import commit_parts, open_history, read_entry_numbers, read_user_ids_from_files


def test_merge_does_not_advance_newest_entry(history, monkeypatch):
    commit_parts(history, range(3))
    monkeypatch.setattr("nextpick.storage.history.MERGE_PART_COUNT", 2)
    history.merge_parts()
    assert (len(history.state.parts), history.state.newest_entry) == (1, 3)


def test_merged_parts_have_bounded_size(history, monkeypatch):
    monkeypatch.setattr("nextpick.storage.history.MAX_MERGED_PART_EVENTS", 6)
    commit_parts(history, range(MERGE_PART_COUNT))
    assert [part.event_count for part in history.state.parts.values()] == [6, 6, 4]


def test_read_cost_does_not_grow_with_entry_count(store, history, monkeypatch):
    commit_parts(history, range(4 * SNAPSHOT_INTERVAL))
    read_names, read_file = [], store.read_file
    monkeypatch.setattr(store, "read_file", lambda name: read_names.append(name) or read_file(name))
    reopened = open_history(store)
    assert reopened.read_events().height == 4 * SNAPSHOT_INTERVAL
    assert reopened.state == history.state
    assert 0 < len(read_names) < SNAPSHOT_INTERVAL + MERGE_PART_COUNT + 5


def test_stale_reader_reads_all_events_after_merge(store, history):
    commit_parts(history, range(MERGE_PART_COUNT - 1))
    reader = open_history(store)
    commit_parts(history, [MERGE_PART_COUNT])
    assert reader.read_events().equals(history.read_events())


def test_merge_that_races_with_erasure_does_not_restore_events(store, history, monkeypatch):
    commit_parts(history, range(3))
    monkeypatch.setattr("nextpick.storage.history.MERGE_PART_COUNT", 2)
    create_file = store.create_file

    def erase_before_commit(name, content):
        if name.startswith(LOG_DIRECTORY):
            monkeypatch.setattr(store, "create_file", create_file)
            erase_ids(History(store), ["u1"])
        return create_file(name, content)

    monkeypatch.setattr(store, "create_file", erase_before_commit)
    history.merge_parts()
    assert read_user_ids_from_files(store) == ["u0", "u2"]


def test_running_writer_continues_from_restored_log(tmp_path, store, history):
    commit_parts(history, [0])
    shutil.copytree(tmp_path / "store", tmp_path / "backup")
    commit_parts(history, [1, 2])
    shutil.rmtree(tmp_path / "store")
    shutil.move(tmp_path / "backup", tmp_path / "store")
    history.refresh()
    commit_parts(history, [3])
    assert read_entry_numbers(open_history(store)) == {"i0": 1, "i3": 2}

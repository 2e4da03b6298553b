import json

import pytest
from click.testing import CliRunner

from nextpick.cli.main import nextpick
from nextpick.storage.history_parts import PARTS_DIRECTORY
from tests.support.event_history import (
    DAY_SECONDS,
    commit_parts,
    make_events,
    open_history,
    read_entry_numbers,
    write_event_file,
)


@pytest.fixture
def store_directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run_command(store_directory, monkeypatch):
    monkeypatch.setattr("nextpick.cli.import_events.interrupt_on_signals", lambda: None)

    def run_command(*arguments):
        arguments = list(map(str, ["--store", store_directory, *arguments]))
        result = CliRunner().invoke(nextpick, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run_command


def test_stats_reports_counts_time_range_and_imports(tmp_path, run_command):
    for name, indices in ("first.csv", range(6)), ("second.csv", range(4, 10)):
        events = make_events(indices, DAY_SECONDS, start_time=DAY_SECONDS * 15_000)
        run_command("import", write_event_file(tmp_path / name, events).path)
    stats = json.loads(run_command("history", "stats", "--json", "--train-window", "2d"))
    imports = stats.pop("imports")
    assert stats == {
        "start_time": "2011-01-26T00:00:00Z",
        "end_time": "2011-02-04T00:00:00Z",
        "event_count": 10,
        "duplicate_count": 2,
        "training_event_count": 3,
        "unreadable_count": 0,
        "ignored_count": 0,
        "lost_count": 0,
        "impression_count": 0,
        "unreadable_impression_count": 0,
        "lost_impression_count": 0,
    }
    assert [(row["file"], row["event_count"], row["duplicate_count"]) for row in imports] == [
        ("first.csv", 6, 0),
        ("second.csv", 4, 2),
    ]
    assert imports[1]["id"] in run_command("history", "stats")


def test_stats_of_empty_store_are_zero(store_directory, run_command):
    store_directory.mkdir()
    stats = json.loads(run_command("history", "stats", "--json"))
    assert (stats["event_count"], stats["training_event_count"], stats["imports"]) == (0, 0, [])


@pytest.mark.parametrize("is_merged", [False, True])
def test_remove_leaves_overlapping_import_complete(tmp_path, store_directory, run_command, monkeypatch, is_merged):
    monkeypatch.setattr("nextpick.storage.history.MERGE_PART_COUNT", 2 if is_merged else 3)
    for name, indices in ("first.csv", range(6)), ("second.csv", range(3, 9)):
        run_command("import", write_event_file(tmp_path / name, make_events(indices)).path)
    assert len(list((store_directory / PARTS_DIRECTORY).iterdir())) == (1 if is_merged else 2)
    import_id = json.loads(run_command("history", "stats", "--json"))["imports"][0]["id"]
    assert "Removed 6 events" in run_command("history", "remove", import_id)
    assert read_entry_numbers(open_history(store_directory)) == {f"i{index}": 2 for index in range(3, 9)}


def test_import_with_other_mapping_reports_replacement(tmp_path, store_directory, run_command, monkeypatch):
    monkeypatch.setattr("nextpick.storage.history.MERGE_PART_COUNT", 2)
    path = write_event_file(tmp_path / "events.csv", make_events(range(2), sku="sku")).path
    assert "replace" not in run_command("import", path)
    commit_parts(open_history(store_directory), [7])
    assert "They replace import" in run_command("import", path, "--map", "item_id=sku")
    assert open_history(store_directory).read_events()["item_id"].to_list() == ["i7", "sku", "sku"]

import gzip
import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

from nextpick.data.event_files import EventFile
from nextpick.storage.history_imports import import_file
from tests.support.event_history import commit_rows, make_events, open_history, write_event_file
from tests.support.synthetic_events import START_TIME

FORMAT_1_STORE = Path(__file__).parents[2] / "fixtures/format_1/store"


def test_overlapping_imports_count_once_under_first_entry(history, tmp_path):
    import_file(history, write_event_file(tmp_path / "first.csv", make_events(range(6))))
    import_file(history, write_event_file(tmp_path / "second.csv", make_events(range(3, 9))))
    expected = [(f"i{index}", 1 + (index > 5)) for index in range(9)]
    assert history.read_events().select("item_id", "entry").rows() == expected


def test_gzipped_copy_counts_once(history, tmp_path):
    import_file(history, file := write_event_file(tmp_path / "events.csv", make_events(range(6))))
    (tmp_path / "events.csv.gz").write_bytes(gzip.compress(file.path.read_bytes()))
    import_file(history, EventFile(tmp_path / "events.csv.gz"))
    assert history.read_events().height == 6


def test_timestamp_formats_of_one_instant_count_once(history, tmp_path):
    # Microsecond fractions that end in 500 lie on the boundary of any rounding to milliseconds.
    microseconds = [1_700_000_000_000_500 + 1_237_000 * index for index in range(300)]
    timestamps_by_format = {
        "microseconds": microseconds,
        "nanoseconds": [value * 1000 + 999 for value in microseconds],
        "iso": [datetime.fromtimestamp(value / 1e6, UTC).isoformat() for value in microseconds],
    }
    for name, timestamps in timestamps_by_format.items():
        events = ({"user_id": "u", "item_id": "i", "timestamp": timestamp} for timestamp in timestamps)
        import_file(history, write_event_file(tmp_path / f"{name}.csv", events))
    assert history.read_events().height == 300


@pytest.mark.parametrize(
    "difference",
    [
        {"timestamp": START_TIME + 0.001},
        {"event_type": "cart"},
        {"event_id": "e"},
        {"user_id": "u"},
        {"rating": 4},
        {"context": '{"device":"phone"}'},
    ],
    ids=lambda difference: next(iter(difference)),
)
def test_events_that_differ_in_one_field_both_count(history, difference):
    commit_rows(history, make_events([0]) + make_events([0], **difference))
    assert history.read_events().height == 2


@pytest.mark.parametrize("timestamp", [None, START_TIME], ids=["undated", "kafka_timestamp"])
def test_repeated_actions_without_event_timestamp_all_count(history, timestamp):
    fields = {"session_id": "s", "timestamp": timestamp, "arrived": START_TIME}
    commit_rows(history, [fields | {"item_id": item_id} for item_id in "aba"])
    assert history.read_events()["item_id"].to_list() == list("aba")


def test_format_1_events_count_once_when_imported_again(tmp_path, store):
    shutil.copytree(FORMAT_1_STORE, tmp_path / "store")
    expected = (history := open_history(store)).read_events()
    expected.drop("arrived", "entry").write_parquet(tmp_path / "export.parquet")
    assert import_file(history, EventFile(tmp_path / "export.parquet")) == expected.height
    assert open_history(store).read_events().equals(expected)


def test_same_day_repeats_in_date_only_files_count_once_each(history, tmp_path):
    for name, repeat_count in ("first", 2), ("second", 3):
        events = [{"user_id": "u", "item_id": item_id, "timestamp": "2026-03-14"} for item_id in "ab" * repeat_count]
        import_file(history, write_event_file(tmp_path / f"{name}.csv", events))
    assert history.read_events().select("item_id", "entry").rows() == list(
        zip("ababab", [1] * 4 + [2] * 2, strict=True)
    )


def test_duplicate_at_midnight_in_timed_file_counts_once(history, tmp_path):
    timestamps = ["2026-03-14T00:00:00Z"] * 2 + ["2026-03-14T00:00:05Z"]
    events = [{"user_id": "u", "item_id": "a", "timestamp": timestamp} for timestamp in timestamps]
    import_file(history, write_event_file(tmp_path / "events.csv", events))
    assert history.read_events().height == 2

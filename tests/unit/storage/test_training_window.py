import pytest

from nextpick.config.settings import Settings, load_settings
from nextpick.storage import training_window
from nextpick.storage.history_imports import import_file
from tests.support.event_history import (
    DAY_SECONDS,
    commit_current_event,
    commit_rows,
    make_events,
    read_stored_item_ids,
    write_event_file,
)

YEAR_1996, YEAR_2017, YEAR_2286 = 830_000_000, 1_500_000_000, 9_999_999_999


def test_window_is_anchored_at_newest_valid_timestamp(store, history):
    timestamps = {"old": 100, "recent": 950, "new": 1000, "future": 10**10}
    rows = [{"session_id": "s", "item_id": key, "timestamp": timestamps[key], "arrived": 1000} for key in timestamps]
    commit_rows(history, rows)
    commit_rows(history, [{"session_id": "s", "item_id": "undated"}])
    assert read_stored_item_ids(store, window=100) == ["future", "new", "recent", "undated"]


def test_default_window_keeps_old_import_after_current_event(history, tmp_path):
    import_file(history, write_event_file(tmp_path / "old.csv", make_events(range(50), start_time=YEAR_2017)))
    commit_current_event(history)
    assert history.read_events(Settings().train_window).height == 51


def test_default_window_keeps_sparse_events_that_span_decades(history, tmp_path):
    import_file(history, write_event_file(tmp_path / "old.csv", make_events(range(200), 40 * DAY_SECONDS, YEAR_1996)))
    assert history.read_events(Settings().train_window).height == 200


def test_default_window_limits_large_history_and_logs_reason(history, monkeypatch, caplog):
    monkeypatch.setattr(training_window, "DEFAULT_EVENT_COUNT", 10)
    for first_index in range(0, 400, 100):
        commit_rows(history, make_events(range(first_index, first_index + 100), DAY_SECONDS, YEAR_2017))
    commit_current_event(history)
    assert history.read_events(Settings().train_window).height == 10 + 90
    assert "Left out 301 of the history's 401 events" in caplog.text
    assert "newest 10 events and 90d more" in caplog.text


def test_explicit_window_of_90_days_is_not_treated_as_default(history, tmp_path, caplog):
    import_file(history, write_event_file(tmp_path / "old.csv", make_events(range(50), start_time=YEAR_2017)))
    commit_current_event(history)
    assert history.read_events(load_settings({"train_window": "90d"}).train_window).height == 1
    assert "Left out 50 of the history's 51 events" in caplog.text
    assert "train_window is 90d" in caplog.text


@pytest.mark.parametrize("window", [Settings().train_window, 90 * DAY_SECONDS])
def test_future_dated_row_does_not_move_window(history, tmp_path, window):
    events = make_events(range(50), start_time=YEAR_2017) + make_events([0], start_time=YEAR_2286)
    import_file(history, write_event_file(tmp_path / "old.csv", events))
    assert history.read_events(window).height == 51

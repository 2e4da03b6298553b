import time

import polars as pl

from nextpick.storage.history import MERGE_PART_COUNT
from nextpick.storage.history_deletion import erase_ids, expire_events
from nextpick.storage.impressions import ImpressionHistory, scan_impressions
from tests.support.event_history import commit_rows
from tests.support.impression_history import commit_impressions, read_impression_ids


def read_stored_ids(store):
    """Return the ids in all part files, whether or not the log references them."""
    directory = ImpressionHistory.parts_directory
    contents = [store.read_file(f"{directory}/{name}") for name in store.list_directory(directory)]
    return sorted(name for content in contents for name in pl.read_parquet(content)["recommendation_id"])


def name_revisions(store, runs):
    """Commit one impression for each (definition_id, applied_time, timestamp), and return their revisions."""
    columns = "definition_id", "applied_time", "timestamp"
    rows = [
        {"recommendation_id": str(index), "experiment": "test", **dict(zip(columns, run, strict=True))}
        for index, run in enumerate(runs)
    ]
    commit_impressions(store, rows)
    return scan_impressions(store).sort("recommendation_id").collect()["experiment_revision"].to_list()


def test_empty_store_has_no_impressions(store):
    impressions = scan_impressions(store).collect()
    assert (impressions.height, impressions.schema["experiment_revision"]) == (0, pl.String)


def test_repeated_impression_counts_once_for_each_placement(store):
    commit_impressions(store, [{"recommendation_id": "a"}, {"recommendation_id": "b"}, {"recommendation_id": "a"}])
    commit_impressions(store, [{"recommendation_id": "a"}, {"recommendation_id": "b", "placement": "cart"}])
    rows = scan_impressions(store).select("recommendation_id", "placement").collect().rows()
    assert sorted(rows) == [("a", "home"), ("b", "cart"), ("b", "home")]


def test_report_of_served_impression_keeps_its_variant(store):
    exposure = {"experiment": "test", "variant": "control", "definition_id": "A", "applied_time": 0}
    commit_impressions(store, [{"recommendation_id": "a"}, {"recommendation_id": "a", **exposure}])
    assert scan_impressions(store).collect()["variant"].to_list() == ["control"]


def test_since_excludes_older_impressions(store):
    commit_impressions(store, [{"recommendation_id": str(second), "timestamp": second} for second in range(4)])
    assert read_impression_ids(store, since=2) == ["2", "3"]


def test_scan_outlives_merge_of_its_parts(store):
    commit_impressions(store, [{"recommendation_id": "first"}])
    impressions = scan_impressions(store)
    for index in range(MERGE_PART_COUNT - 1):
        commit_impressions(store, [{"recommendation_id": str(index)}])
    assert len(store.list_directory(ImpressionHistory.parts_directory)) == 1
    assert impressions.select("recommendation_id", "items").collect().rows() == [("first", ["a", "b"])]


def test_restart_continues_revision(store):
    assert name_revisions(store, [("A", 0, 5), ("A", 10, 15)]) == ["A", "A"]


def test_return_to_earlier_definition_starts_revision(store):
    assert name_revisions(store, [("A", 0, 5), ("B", 10, 15), ("A", 20, 25), ("A", 21, 26)]) == ["A", "B", "A-2", "A-2"]


def test_worker_that_restarts_with_outdated_file_starts_no_revision(store):
    runs = [("A", 0, 13), ("B", 10, 30), ("A", 12, 14), ("B", 15, 20)]
    assert name_revisions(store, runs) == ["A", "B", "A", "B"]


def test_erasure_deletes_impressions_of_user_and_linked_sessions(history, store):
    commit_rows(history, [{"user_id": "erased", "session_id": "linked by event", "item_id": "i", "timestamp": 1}])
    rows = [
        {"recommendation_id": "1", "user_id": "erased"},
        {"recommendation_id": "2", "session_id": "linked by event"},
        {"recommendation_id": "3", "session_id": "linked by impression", "user_id": "erased"},
        {"recommendation_id": "4", "session_id": "linked by impression"},
        {"recommendation_id": "other account", "session_id": "linked by event", "user_id": "other"},
        {"recommendation_id": "without ids"},
    ]
    commit_impressions(store, rows)
    assert erase_ids(history, ["erased"]).impression_count == 4
    assert read_stored_ids(store) == ["other account", "without ids"]


def test_impression_copied_after_its_erasure_is_not_stored(history, store):
    erase_ids(history, [], ["erased"])
    commit_impressions(store, [{"recommendation_id": name, "session_id": name} for name in ("erased", "kept")])
    assert read_stored_ids(store) == ["kept"]


def test_scan_applies_interrupted_erasure(history, store):
    commit_impressions(store, [{"recommendation_id": name, "user_id": name} for name in ("erased", "kept")])
    history.erasures.add_erasure(["erased"])
    assert read_impression_ids(store) == ["kept"]


def test_retention_deletes_old_impressions(store):
    commit_impressions(store, [{"recommendation_id": str(age), "timestamp": time.time() - age} for age in (10, 1000)])
    expire_events(ImpressionHistory(store), 100)
    assert read_stored_ids(store) == ["10"]

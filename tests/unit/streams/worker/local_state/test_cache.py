"""The bounded cache in front of the database."""

import time
from unittest.mock import patch

from nextpick.sessions.store import StoredSession, get_profile_key


def test_cache_holds_only_most_recent_sessions(worker):
    assert (list(worker.state.sessions.cache), worker.table.count_sessions()) == (["c"], 3)


async def test_uncached_session_continues(worker):
    assert await worker.send_event("a") == 2


async def test_uncached_profile_continues(start_worker):
    worker = start_worker()
    for session_id, user_id in ("a", "u"), ("b", "v"), ("c", "u"):
        await worker.send_event(session_id, user_id=user_id)
        worker.flush_database()
    assert worker.state.profiles[get_profile_key("u")].length == 2


def test_request_reads_uncached_session_without_caching_it(worker):
    worker.state.checkpoint_time = time.time()
    assert worker.table.get_active_session(0, "a").length == 1
    assert list(worker.state.sessions.cache) == ["c"]


async def test_new_session_reads_no_database_while_all_sessions_are_cached(start_worker):
    worker = start_worker(cached_sessions=10)
    with patch.object(worker.state.database, "read_value", side_effect=AssertionError):
        assert [await worker.send_event(session_id) for session_id in "aba"] == [1, 1, 2]


async def test_session_that_leaves_cache_frees_its_hidden_state_row(worker):
    await worker.send_event("d")
    session = worker.state.sessions.cache["d"]
    assert session.cache_row <= 2


def test_cache_holds_fewer_large_sessions(worker):
    sessions = {str(index): StoredSession() for index in range(100)}
    worker.state.sessions.update(sessions)
    worker.state.sessions.record_changes(sessions, [bytes(10_240)] * 100)
    worker.state.sessions.trim_cache(100)
    assert len(worker.state.sessions.cache) == 10


async def test_database_is_not_scanned_while_no_session_can_be_idle(start_worker):
    worker = start_worker()
    for session_id, record_time in ("a", 1000), ("b", 1090):
        await worker.send_event(session_id, record_time)
    worker.flush_database()
    assert list(worker.table.scan_for_deletions()) == []


async def test_idle_uncached_sessions_are_deleted_from_database_and_changelog(worker, start_worker, tmp_path):
    await worker.send_event("b", record_time=100)
    await worker.send_event("d", record_time=150)
    await worker.run_maintenance()
    assert worker.get_session_lengths() == start_worker(tmp_path / "other").get_session_lengths() == {"b": 2, "d": 1}

"""`forget` reaches the cache, the database's files and the changelog."""

import time

import pytest

from nextpick.sessions.store import get_profile_key
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from tests.support.disk_harness import disable_compression, limit_file_size, list_files_containing

ERASED_USER = "zz-erased-user"  # the last key of a table file is also in the manifest


@pytest.fixture
def erasures(tmp_path):
    return ErasureLog(ObjectStore(str(tmp_path / "store")))


@pytest.fixture
async def worker(start_worker, erasures, state_root):
    """A worker whose files have ERASED_USER's profile and two sessions, none of which is cached."""
    with disable_compression():
        worker = start_worker(erasures=erasures)
        for session_id, user_id in ("first", ERASED_USER), (None, ERASED_USER), ("kept", "kept-user"):
            await worker.send_event(session_id, user_id=user_id)
            worker.flush_database()
        assert list_files_containing(state_root, ERASED_USER)
        yield worker


def test_erased_session_is_hidden_before_scan(worker, erasures):
    erasures.add_erasure([ERASED_USER])
    worker.table.apply_erasures()
    assert "first" not in worker.state.sessions
    assert worker.state.profiles.get(get_profile_key(ERASED_USER)) is None


async def test_session_that_starts_during_scan_is_kept(worker, erasures):
    erasures.add_erasure([ERASED_USER])
    lengths = [await worker.send_event("first", time.time(), ERASED_USER) for _ in range(2)]
    await worker.run_maintenance()
    assert (lengths, worker.state.sessions["first"].length) == ([1, 2], 2)


async def test_erased_user_leaves_changelog(worker, erasures, start_worker, tmp_path):
    erasures.add_erasure([ERASED_USER])
    worker.table.apply_erasures()
    await worker.run_maintenance()
    state = start_worker(tmp_path / "other").state
    assert (list(state.sessions), list(state.profiles)) == (["kept"], [get_profile_key("kept-user")])


async def test_erased_user_leaves_every_file(worker, erasures, state_root):
    erasures.add_erasure([ERASED_USER])
    worker.table.apply_erasures()
    await worker.run_maintenance()
    assert list_files_containing(state_root, ERASED_USER) == []
    assert list_files_containing(state_root, "kept-user")


@pytest.mark.parametrize("has_scanned", [False, True])
async def test_erasure_is_completed_after_restart(worker, erasures, start_worker, state_root, has_scanned):
    erasures.add_erasure([ERASED_USER])
    if has_scanned:
        worker.table.apply_erasures()
        await worker.maintenance.run_scans()
    worker.stop()
    await start_worker(erasures=erasures).run_maintenance()
    assert list_files_containing(state_root, ERASED_USER) == []


async def test_completed_erasure_is_not_scanned_for_after_restart(worker, erasures, start_worker):
    erasures.add_erasure([ERASED_USER])
    worker.table.apply_erasures()
    await worker.run_maintenance()
    worker.stop()
    assert list(start_worker(erasures=erasures).table.scan_for_deletions()) == []


async def test_erasure_in_restored_store_is_applied_although_its_number_was(worker, erasures, start_worker, tmp_path):
    erasures.add_erasure(["another-user"])
    worker.table.apply_erasures()
    await worker.run_maintenance()
    worker.stop()
    (restored_erasures := ErasureLog(ObjectStore(str(tmp_path / "restored")))).add_erasure([ERASED_USER])
    assert "first" not in start_worker(erasures=restored_erasures).state.sessions


async def test_record_written_without_knowledge_of_erasure_is_erased(worker, erasures, start_worker, tmp_path):
    erasures.add_erasure(["late-user"])
    worker.table.apply_erasures()
    await worker.run_maintenance()
    worker.stop()
    await start_worker(tmp_path / "other").send_event("late", user_id="late-user")
    assert "late" not in start_worker(erasures=erasures).state.sessions


async def test_erasure_deletes_files_that_cannot_be_rewritten(worker, erasures, state_root):
    erasures.add_erasure([ERASED_USER])
    worker.table.apply_erasures()
    with limit_file_size(1):
        await worker.run_maintenance()
    assert list_files_containing(state_root, ERASED_USER) == []
    assert await worker.send_event("kept", user_id="kept-user") == 2


def test_scan_yields_after_bounded_batches(worker, erasures, monkeypatch):
    monkeypatch.setattr("nextpick.streams.worker.local_state.disk_store.SCAN_BATCH_SIZE", 1)
    erasures.add_erasure([ERASED_USER])
    worker.table.apply_erasures()
    counts = [worker.table.count_sessions() + worker.table.count_profiles() for _ in worker.table.scan_for_deletions()]
    assert sorted(set(counts)) == [2, 3, 4, 5]

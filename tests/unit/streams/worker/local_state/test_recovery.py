"""The changelog is the truth, whatever has happened to the local files."""

import os
import random
import shutil

import pytest

from nextpick.config.settings import Settings
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.worker.local_state.database import InvalidStateError
from nextpick.streams.worker.local_state.directory import StateDirectory
from nextpick.streams.worker.session_table import SessionTable
from tests.support.disk_harness import compact_records, corrupt_table_files, limit_file_size
from tests.support.processor_harness import make_consumer_record

INITIAL_LENGTHS = {"a": 1, "b": 1, "c": 1}


def test_restart_reads_only_last_record(worker, start_worker):
    worker.stop()
    restarted = start_worker()
    assert (restarted.restored_count, restarted.get_session_lengths()) == (1, INITIAL_LENGTHS)


async def test_restart_after_kill_reads_records_since_last_flush(worker, start_worker):
    await worker.send_event("a")
    worker.kill()
    restarted = start_worker()
    # The saved position, the session and the offsets.
    assert (restarted.restored_count, restarted.get_session_lengths()) == (3, INITIAL_LENGTHS | {"a": 2})


async def test_replayed_events_are_skipped_after_restart(worker, start_worker):
    worker.stop()
    assert start_worker().process_events([("x", 1)] * 5, start=1) == {4: 1}


async def test_unacknowledged_checkpoint_is_not_saved(worker, start_worker):
    worker.process_events([("a", 1)] * 5, start=4)
    assert worker.table.create_checkpoint(0)
    worker.stop()
    assert start_worker().get_session_lengths() == INITIAL_LENGTHS


async def test_session_without_checkpoint_is_not_counted_after_restart(worker, start_worker):
    worker.process_events([("d", 1)] * 5, start=4)
    worker.stop()
    assert start_worker().table.count_sessions() == 3


async def test_changes_of_owner_on_another_host_are_applied(worker, start_worker, tmp_path):
    worker.stop()
    await start_worker(tmp_path / "other").send_event("a")
    assert start_worker().get_session_lengths() == INITIAL_LENGTHS | {"a": 2}


async def test_session_whose_tombstone_was_compacted_away_is_not_restored(worker, start_worker, tmp_path):
    worker.stop()
    other_owner = start_worker(tmp_path / "other", cached_sessions=10)
    for _ in range(2):
        await other_owner.send_event("d", record_time=500)
    assert start_worker(changelog=compact_records(worker.changelog)).get_session_lengths() == {"d": 2}


async def test_partitions_with_gaps_in_their_changelogs_do_not_restart_each_others_recovery(
    worker, tmp_path, monkeypatch
):
    monkeypatch.setattr("nextpick.streams.worker.local_state.disk_state.SAVE_BATCH_SIZE", 1)
    table = SessionTable(Settings(), 2, ErasureLog(), [])
    table.state_directory = StateDirectory(tmp_path / "two", "sessions", 1)
    offsets = range(len(worker.changelog) + 5)  # the last ones have no record

    def recover_partitions():
        table.assign_partitions({0, 1}, {0: offsets, 1: offsets})
        try:
            for partition in 0, 1:
                table.restore_partition(partition, worker.changelog, offsets[-1])
        except InvalidStateError:
            table.invalidate()
        return table.is_valid

    assert recover_partitions()
    table.release_partitions(set())
    assert [recover_partitions() for _ in range(3)] == [False, False, True]
    assert table.count_sessions() == 2 * len(INITIAL_LENGTHS)
    table.release_partitions(set())


@pytest.mark.parametrize("event_count", [0, 1, 9], ids=["empty", "shorter", "longer"])
@pytest.mark.parametrize("topic_id_hash", [1, 2], ids=["same_topic_id", "other_topic_id"])
async def test_files_of_another_changelog_are_rebuilt(worker, start_worker, tmp_path, event_count, topic_id_hash):
    worker.stop()
    other_owner = start_worker(tmp_path / "other", changelog=[])
    for _ in range(event_count):
        await other_owner.send_event("x")
    restarted = start_worker(changelog=other_owner.changelog, topic_id_hash=topic_id_hash)
    assert restarted.get_session_lengths() == other_owner.get_session_lengths()


def test_files_of_another_partition_are_emptied(worker):
    path = worker.state.database.path
    worker.stop()
    path.rename(path.with_name("1-0"))
    worker.table.assign_partitions({1}, {1: range(100)})
    assert worker.table.count_sessions() == 0


@pytest.mark.parametrize("pattern", ["*.sst", "MANIFEST*", "CURRENT", "*"])
@pytest.mark.parametrize("damage", ["deleted", "truncated", "overwritten"])
def test_damaged_files_are_rebuilt(worker, start_worker, pattern, damage):
    worker.stop()
    for path in worker.state.database.path.glob(pattern):
        size = path.stat().st_size
        if damage == "deleted":
            path.unlink()
        elif damage == "truncated":
            os.truncate(path, size // 2)
        else:
            path.write_bytes(random.Random(0).randbytes(size))
    assert start_worker().get_session_lengths() == INITIAL_LENGTHS


async def test_corruption_found_during_batch_commits_no_offset_and_is_rebuilt(worker, state_root):
    worker.process_events([("c", 1)] * 5, start=4)
    corrupt_table_files(state_root)
    with pytest.raises(InvalidStateError, match="checksum"):
        worker.process_events([("a", 1)] * 6, start=5)
    worker.recover_partition()
    assert await worker.processor.checkpointer.write_checkpoint() == {}
    assert worker.get_session_lengths() == INITIAL_LENGTHS


async def test_sessions_continue_while_disk_is_full(worker):
    await worker.send_event("a")
    with limit_file_size(1):
        assert worker.state.save_changes()
        assert not worker.state.database.flush_writes()
        assert not worker.table.state_directory.has_free_space()
    assert [await worker.send_event(session_id) for session_id in "bcab"] == [2, 2, 3, 3]
    assert worker.table.find_failing_partitions() == {0}
    worker.recover_partition()
    assert (worker.table.find_failing_partitions(), worker.get_session_lengths()) == (set(), {"a": 3, "b": 3, "c": 2})


def test_partition_is_kept_in_memory_if_disk_is_full_at_start(worker, start_worker):
    worker.stop()
    with limit_file_size(1):
        restarted = start_worker()
    assert (restarted.table.find_failing_partitions(), restarted.get_session_lengths()) == ({0}, INITIAL_LENGTHS)


def test_partition_is_kept_in_memory_if_directory_cannot_be_created(worker, start_worker, tmp_path):
    (tmp_path / "file").touch()
    assert start_worker(tmp_path / "file/state").get_session_lengths() == INITIAL_LENGTHS


async def test_sessions_continue_after_files_are_deleted_under_worker(worker, state_root):
    shutil.rmtree(state_root)
    assert await worker.send_event("a") == 2


async def test_record_of_another_writer_is_read_after_restart(worker, start_worker):
    offset = worker.changelog[-1].offset + 1
    worker.changelog.append(make_consumer_record(offset, None, worker.changelog[1].key))  # deletes session a
    worker.producer.written_offsets[worker.changelog_partition] = range(offset + 1, offset + 1)
    await worker.send_event("b")
    worker.stop()
    assert start_worker().get_session_lengths() == {"b": 2, "c": 1}


@pytest.mark.parametrize("seed", range(2))
async def test_state_equals_changelog_after_random_faults(start_worker, tmp_path, seed):
    rng, roots, stream_time = random.Random(seed), [tmp_path / "first", tmp_path / "second"], 1
    worker, expected_lengths, last_times = start_worker(roots[0], cached_sessions=2), {}, {}
    for _ in range(150):
        session_id, stream_time = rng.choice("abcdefgh"), stream_time + rng.choice([1, 1, 30])
        is_open = stream_time - last_times.get(session_id, -100) <= 100
        expected_lengths[session_id], last_times[session_id] = is_open and expected_lengths[session_id], stream_time
        expected_lengths[session_id] += 1
        assert await worker.send_event(session_id, stream_time) == expected_lengths[session_id]
        if (fraction := rng.random()) < 0.2:
            await worker.run_maintenance()
            worker.state.save_changes()
        elif fraction < 0.23:
            worker.flush_database()
        elif fraction < 0.25:
            worker.changelog[:] = compact_records(worker.changelog)
        elif fraction < 0.3:
            rng.choice([worker.stop, worker.kill])()
            worker = start_worker(rng.choice(roots), cached_sessions=2)
        assert worker.table.count_sessions() == len(worker.get_session_lengths())
    assert worker.get_session_lengths() == start_worker(tmp_path / "rebuilt").get_session_lengths()

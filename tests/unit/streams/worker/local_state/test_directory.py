import asyncio
import stat

import pytest

from nextpick.streams.worker.local_state.directory import StateDirectory


@pytest.fixture
def directory(state_root):
    return StateDirectory(state_root, "shop.sessions", 1)


@pytest.fixture
def database(directory):
    yield (database := directory.open_database(0))
    database.close()


def test_directories_are_private(database, state_root):
    paths = state_root, database.path.parent, database.path
    assert {stat.S_IMODE(path.stat().st_mode) for path in paths} == {0o700}


def test_locked_database_is_not_shared(directory, database):
    database.write_changes([(b"key", b"value")])
    other_database = directory.open_database(0)
    assert (other_database.path.name, other_database.read_value(b"key")) == ("0-1", None)
    other_database.close()


async def test_next_owner_waits_for_release(directory, database):
    database.write_changes([(b"key", b"value")])
    asyncio.get_running_loop().call_soon(database.close)
    await directory.wait_for_release([0], timeout_seconds=60)
    next_database = directory.open_database(0)
    assert next_database.read_value(b"key") == b"value"
    next_database.close()


@pytest.mark.parametrize(
    ("is_closed", "min_unused_seconds", "is_kept"), [(False, 0, True), (True, 60, True), (True, 0, False)]
)
def test_only_unused_database_is_deleted(directory, database, is_closed, min_unused_seconds, is_kept):
    if is_closed:
        database.close()
    directory.delete_unused_databases(min_unused_seconds)
    assert database.path.exists() == is_kept

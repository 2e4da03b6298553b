import shutil

import pytest

from nextpick.storage.erasures import HASH_KEY_PATH, ErasureLog
from nextpick.storage.object_store import CorruptDataError, ObjectStore, StoreError


class ReadOnlyStore(ObjectStore):
    def create_file(self, name, content):
        raise StoreError(f"Cannot write {name}: the store is read-only.")


def load_erasures(directory, store_class=ObjectStore):
    erasures = ErasureLog(store_class(str(directory)))
    erasures.refresh()
    return erasures


def add_erasures(directory, *user_ids):
    for user_id in user_ids:
        load_erasures(directory).add_erasure([user_id])


def restore_backup(directory):
    shutil.rmtree(directory)
    shutil.copytree(directory.with_name("backup"), directory)


@pytest.fixture(params=[["old"], []], ids=["backup_with_key", "backup_without_key"])
def store_directory(request, tmp_path):
    """Return a store whose backup does not have the erasures of lost-1 and lost-2."""
    (directory := tmp_path / "store").mkdir()
    add_erasures(directory, *request.param)
    shutil.copytree(directory, tmp_path / "backup")
    add_erasures(directory, "lost-1", "lost-2")
    return directory


def test_missing_hash_key_raises(tmp_path):
    add_erasures(tmp_path, "erased")
    (tmp_path / HASH_KEY_PATH).unlink()
    with pytest.raises(CorruptDataError, match="key"):
        load_erasures(tmp_path)


def test_add_erasure_rejects_single_string(store):
    with pytest.raises(TypeError, match="user_ids is a str"):
        ErasureLog(store).add_erasure("user")


def test_erased_user_is_dropped_from_metadata_and_friend_lists(tmp_path):
    add_erasures(tmp_path, "erased")
    users = {"erased": {"age": 30}, "other": {"friends": ["erased", "third"]}}
    assert load_erasures(tmp_path).drop_erased_users(users) == {"other": {"friends": ["third"]}}


@pytest.mark.parametrize("new_count", [1, 2, 3])
def test_reader_applies_erasures_that_reuse_entry_numbers(store_directory, new_count):
    reader, new_ids = load_erasures(store_directory), [f"new-{index}" for index in range(new_count)]
    applied_count = reader.count
    restore_backup(store_directory)
    add_erasures(store_directory, *new_ids)
    reader.refresh()
    assert [user_id for user_id in new_ids if reader.get_cutoff(user_id, after=applied_count) > 0] == new_ids
    assert reader.count == applied_count + new_count


@pytest.mark.parametrize("new_ids", [[], ["new"]])
def test_readers_append_each_lost_erasure_once(store_directory, new_ids):
    readers = [load_erasures(store_directory) for _ in range(2)]
    expected_cutoffs = {user_id: readers[0].get_cutoff(user_id) for user_id in ("lost-1", "lost-2")}
    expected_count = readers[0].count + len(new_ids)
    restore_backup(store_directory)
    add_erasures(store_directory, *new_ids)
    for reader in readers:
        reader.refresh()
    restarted = load_erasures(store_directory)
    assert {user_id: restarted.get_cutoff(user_id) for user_id in expected_cutoffs} == expected_cutoffs
    assert len(list(store_directory.glob("erasures/log/*"))) == expected_count


def test_read_only_reader_reports_lost_erasures_and_keeps_applying_them(store_directory):
    reader = load_erasures(store_directory, ReadOnlyStore)
    restore_backup(store_directory)
    add_erasures(store_directory, "new")
    store_count = load_erasures(store_directory).count
    with pytest.raises(StoreError, match="has lost 2 entries"):
        reader.refresh()
    assert min(reader.get_cutoff(user_id, after=store_count) for user_id in ("lost-1", "lost-2", "new")) > 0


def test_reader_does_not_recreate_missing_store(store_directory):
    reader = load_erasures(store_directory)
    shutil.rmtree(store_directory)
    with pytest.raises(StoreError, match="does not exist"):
        reader.refresh()
    assert not store_directory.exists()

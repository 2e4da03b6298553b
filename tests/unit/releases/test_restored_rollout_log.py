"""A running reader of a rollout log, after the store is restored from a backup."""

import shutil

import pytest

from nextpick.releases.rollouts import ReleaseStatus, RolloutLog
from nextpick.storage.object_store import ObjectStore, StoreError


def add_releases(directory, release_ids):
    rollout_log = RolloutLog(ObjectStore(str(directory)), "next")
    for name in release_ids:
        rollout_log.update_state(lambda state, name=name: state.releases.update({name: ReleaseStatus("stored", "")}))
    return rollout_log


@pytest.mark.parametrize("new_release_ids", ["", "x", "xy", "xyz"])
def test_reader_follows_restored_log(tmp_path, new_release_ids):
    reader = add_releases(tmp_path, "abc")
    assert reader.read_state().entry_number == 3
    for entry_number in 2, 3:
        (tmp_path / f"feeds/next/log/{entry_number:08}.json").unlink()
    add_releases(tmp_path, new_release_ids)
    assert "".join(reader.read_state().releases) == f"a{new_release_ids}"


def test_reader_raises_until_missing_log_is_recreated(tmp_path):
    reader = add_releases(tmp_path, "abc")
    reader.read_state()
    shutil.rmtree(tmp_path / "feeds")
    with pytest.raises(StoreError, match=r"Entry 3 .* is gone"):
        reader.read_state()
    add_releases(tmp_path, "x")
    assert list(reader.read_state().releases) == ["x"]

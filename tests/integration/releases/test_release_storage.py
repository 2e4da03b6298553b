"""Releases and rollout logs in a local directory and in S3."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from nextpick.releases.artifacts import ITEM_EMBEDDINGS, load_release
from nextpick.releases.rollouts import ReleaseStatus, RolloutLog
from nextpick.storage.object_store import CorruptDataError, ObjectStore

EMBEDDINGS_PATH = f"gru+carnn/{ITEM_EMBEDDINGS}"


def test_concurrent_writers_lose_no_updates(store_url):
    def add_releases(writer_name):
        rollout_log = RolloutLog(ObjectStore(store_url), "next")
        for index in range(10):
            statuses = {f"{writer_name}{index}": ReleaseStatus("stored", "")}
            rollout_log.update_state(lambda state, statuses=statuses: state.releases.update(statuses))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_releases, "wxyz"))
    state = RolloutLog(ObjectStore(store_url), "next").read_state()
    assert (state.entry_number, len(state.releases)) == (40, 40)


def test_loaded_release_equals_saved_release(store_url, save_releases, ascending_release):
    store = save_releases(store_url, ascending_release).store
    assert load_release(store, "next", ascending_release.manifest.id) == ascending_release


def test_missing_file_is_detected(store_url, save_releases, ascending_release):
    store, release_id = save_releases(store_url, ascending_release).store, ascending_release.manifest.id
    store.delete_path(f"feeds/next/releases/{release_id}/{EMBEDDINGS_PATH}")
    with pytest.raises(CorruptDataError, match=r"missing its file gru\+carnn/items"):
        load_release(store, "next", release_id)


def test_corrupt_file_is_detected(store_url, save_releases, ascending_release):
    store, release_id = save_releases(store_url, ascending_release).store, ascending_release.manifest.id
    store.delete_path(path := f"feeds/next/releases/{release_id}/{EMBEDDINGS_PATH}")
    store.create_file(path, ascending_release.files[EMBEDDINGS_PATH][:-1] + b"?")
    with pytest.raises(CorruptDataError, match="does not match its checksum"):
        load_release(store, "next", release_id)


def test_pruning_deletes_only_pruned_and_abandoned_directories(
    store_url, save_releases, ascending_release, descending_release
):
    rollout_log = save_releases(store_url, ascending_release, descending_release)
    store = rollout_log.store
    abandoned_id, in_progress_id = "20200101-000000-abc123", "29990101-000000-abc123"
    for release_id in abandoned_id, in_progress_id:
        store.create_file(f"feeds/next/releases/{release_id}/vocabulary.json", b"incomplete")

    def reject_and_prune(state):
        state.releases["new"] = ReleaseStatus("rejected", "")
        state.prune_releases(0)

    rollout_log.update_state(reject_and_prune)
    release_ids = ascending_release.manifest.id, descending_release.manifest.id, abandoned_id, in_progress_id
    contents = [store.read_file(f"feeds/next/releases/{release_id}/vocabulary.json") for release_id in release_ids]
    assert list(map(bool, contents)) == [True, False, False, True]


def test_rollouts_import_neither_numpy_nor_polars():
    """Either would delay `releases rollback` and `releases promote`."""
    code = "import sys, nextpick.releases.rollouts; print(*{'numpy', 'polars'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == []

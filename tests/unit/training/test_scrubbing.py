"""User rows in stored releases: removal after an erasure, and migration from format 1."""

import io
import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import onnx
import pytest

from nextpick.features.pseudonyms import hash_user_id
from nextpick.recommender import Recommender
from nextpick.releases.artifacts import find_release_users, get_pseudonyms, load_release
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from tests.support.format_1 import BLEND_RELEASE, copy_store, read_fixture
from tests.support.stored_users import compute_unkeyed_hash, find_files_with_pseudonym, load_live_release, scrub_store

USER_FEEDS = "for_you", "blend", "switch"


def get_user_embeddings(release):
    """Return every table of user embeddings in the fixture's release of the feed `blend`."""
    tables = [np.load(io.BytesIO(release.files["lstm+strnn/weights.npz"]))["strnn.users.weight"]]
    for path, name in ("lstm+strnn/step.onnx", "strnn.users.weight"), ("social/query.onnx", "model.tastes"):
        initializers = onnx.load_from_string(release.files[path]).graph.initializer
        tables += [onnx.numpy_helper.to_array(initializer) for initializer in initializers if initializer.name == name]
    return tables


def get_history_items(release, user_index):
    start, end = release.files.read_array("past/starts.npy")[user_index:][:2]
    return release.files.read_array("past/items.npy")[start:end].tolist()


@pytest.fixture
def format_1_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return copy_store(tmp_path)


def test_find_release_users_reads_both_formats(format_1_store):
    assert find_release_users(format_1_store, ["user-2", "user-5", "nobody"]) == {"user-2"}
    scrub_store()
    assert find_release_users(format_1_store, ["user-2", "user-6", "nobody"]) == {"user-2"}


def test_migration_replaces_every_unkeyed_hash(format_1_store):
    assert len(find_files_with_pseudonym("store", compute_unkeyed_hash("user-2"))) == len(USER_FEEDS)
    scrub_store()
    assert not any(find_files_with_pseudonym("store", compute_unkeyed_hash(f"user-{index}")) for index in range(60))


def test_migrated_releases_give_the_same_lists(format_1_store):
    cases = [case for case in read_fixture("expected") if case["feed"] in USER_FEEDS]
    # In `blend`, user-2 links to the erased user-6, whose embedding no longer contributes.
    cases = [case for case in cases if (case["feed"], case["query"].get("user_id")) != ("blend", "user-2")]

    def get_responses():
        recommenders = {feed: Recommender.load("store", feed, device="cpu") for feed in USER_FEEDS}
        responses = (recommenders[case["feed"]].recommend(**case["query"]) for case in cases)
        return [(response.release, response.items, response.scores) for response in responses]

    expected = get_responses()
    scrub_store()
    assert get_responses() == expected


def test_migration_removes_the_rows_of_an_unserved_feed(format_1_store):
    manifest = msgspec.structs.replace(load_live_release(format_1_store, "blend").manifest, feed="social")
    shutil.copytree("store/feeds/blend", "store/feeds/social")
    Path("store/feeds/social/releases", BLEND_RELEASE, "manifest.json").write_bytes(msgspec.json.encode(manifest))
    scrub_store()
    migrated = load_live_release(format_1_store, "social")
    assert get_pseudonyms(migrated.files) == []
    assert not list(Path("store/feeds/social").rglob("past"))
    assert [table[1:].any() for table in get_user_embeddings(migrated)] == [False] * 3
    assert Recommender.load("store", "social").recommend(["item-0"]).model != "popular"


@pytest.mark.parametrize("user_id", ["user-6", "user-8"], ids=["format 1 erasure", "new erasure"])
def test_scrubbing_removes_only_the_erased_users_rows(format_1_store, user_id):
    original = load_live_release(format_1_store, "blend")
    user_indices = {pseudonym: index for index, pseudonym in enumerate(get_pseudonyms(original.files), 1)}
    erased_index, kept_index = (user_indices[compute_unkeyed_hash(name)] for name in (user_id, "user-9"))
    assert all(table[erased_index].any() for table in get_user_embeddings(original))
    assert erased_index in original.files.read_array("past/friends.npy")
    scrub_store()
    ErasureLog(format_1_store).add_erasure(["user-8"])
    scrub_store()

    release = load_live_release(format_1_store, "blend")
    assert not find_files_with_pseudonym("store", hash_user_id(user_id, release.user_key))
    assert sum(pseudonym >= 0 for pseudonym in get_pseudonyms(release.files)) == len(user_indices) - 2
    assert not get_history_items(release, erased_index)
    assert not release.files.read_array("past/attributes.npy")[erased_index].any()
    assert not release.files.read_array("past/friends.npy")[erased_index].any()
    assert erased_index not in release.files.read_array("past/friends.npy")
    assert get_history_items(release, kept_index) == get_history_items(original, kept_index)
    for table, original_table in zip(get_user_embeddings(release), get_user_embeddings(original), strict=True):
        assert not table[erased_index].any()
        np.testing.assert_array_equal(table[kept_index], original_table[kept_index])
    stored_names = [path.name for path in Path("store/feeds/blend").rglob("*")]
    assert [stored_names.count(name) for name in ("starts.npy", "step.onnx", "weights.npz")] == [1, 1, 1]


def test_format_1_release_trained_on_a_file_keeps_users_that_the_history_lacks(format_1_store, caplog):
    shutil.rmtree("store/history")
    [path] = Path("store/feeds/for_you").rglob("manifest.json")
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest | {"data": manifest["data"] | {"history_entry": 0}}))
    scrub_store()
    assert Recommender.load("store", "for_you").recommend(user_id="user-2").model != "popular"
    assert f"Release {manifest['id']} keeps 59 users" in caplog.text


def test_migration_removes_a_user_with_neither_events_nor_metadata(format_1_store):
    # In the fixture, user-1 and user-4 had metadata and no events.
    scrub_store(user_metadata={"user-1": {"user_id": "user-1"}})
    assert find_release_users(format_1_store, ["user-1", "user-4"]) == {"user-1"}


def test_scrubbing_recovers_from_a_crash_at_any_write(tmp_path, save_releases, for_you_release):
    class Crash(BaseException):
        pass

    def limit_writes(method):
        def write_or_crash(*arguments):
            if not remaining_writes:
                raise Crash
            remaining_writes.pop()
            return method(*arguments)

        return write_or_crash

    for write_count in range(100):
        store = save_releases(directory := tmp_path / str(write_count), for_you_release).store
        ErasureLog(store).add_erasure(["user-2"])
        remaining_writes = [None] * write_count
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ObjectStore, "create_file", limit_writes(ObjectStore.create_file))
            patch.setattr(ObjectStore, "delete_path", limit_writes(ObjectStore.delete_path))
            try:
                scrub_store(directory)
                break
            except Crash:
                pass
        release = load_live_release(store, "for_you")
        scrub_store(directory)
        assert not find_files_with_pseudonym(directory, hash_user_id("user-2", release.user_key))
        assert len(list(directory.rglob("starts.npy"))) == 1
    assert 10 < write_count < 99


def test_reader_follows_a_revision_committed_during_the_read(tmp_path, save_releases, for_you_release, monkeypatch):
    store = save_releases(tmp_path, for_you_release).store
    ErasureLog(store).add_erasure(["user-2"])
    read_file = store.read_file

    def scrub_before_read(path):
        if path.endswith("past/items.npy"):
            scrub_store(tmp_path)
        return read_file(path)

    monkeypatch.setattr(store, "read_file", scrub_before_read)
    assert load_release(store, "for_you", for_you_release.manifest.id).manifest.revision == 1

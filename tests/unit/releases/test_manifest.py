import shutil
from pathlib import Path

import msgspec
import pytest

from nextpick.releases.artifacts import (
    MANIFEST,
    VOCABULARY,
    ArtifactBundle,
    Release,
    get_release_directory,
    get_releases_directory,
    load_manifest,
    save_release,
)
from nextpick.releases.manifest import ComponentSpec, Manifest
from nextpick.storage.object_store import ObjectStore

FORMAT_1_STORE = Path(__file__).parents[2] / "fixtures/format_1/store"


def load_metadata_inputs(store, feed):
    [release_id] = store.list_directory(get_releases_directory(feed))
    return {
        component.name: component.metadata_inputs for component in load_manifest(store, feed, release_id).components
    }


@pytest.mark.parametrize(
    ("feed", "expected"),
    [
        ("blend", {"lstm+strnn": [], "content": [], "social": ["friends"], "neumf": []}),
        ("switch", {"popular": [], "asdae": ["attributes"]}),
    ],
)
def test_format_1_manifest_gains_metadata_inputs(feed, expected):
    assert load_metadata_inputs(ObjectStore(str(FORMAT_1_STORE)), feed) == expected


def test_revision_stored_without_metadata_inputs_gains_them(tmp_path):
    shutil.copytree(FORMAT_1_STORE / "feeds/switch", tmp_path / "feeds/switch")
    [release_id] = (store := ObjectStore(str(tmp_path))).list_directory(get_releases_directory("switch"))
    directory = get_release_directory("switch", release_id)
    revision = msgspec.json.decode(store.read_file(f"{directory}/{MANIFEST}")) | {"format": 2, "revision": 1}
    store.create_file(f"{directory}/revisions/00000001.json", msgspec.json.encode(revision))
    assert load_manifest(store, "switch", release_id).revision == 1
    assert load_metadata_inputs(store, "switch") == {"popular": [], "asdae": ["attributes"]}


def test_stored_metadata_inputs_are_not_overwritten(tmp_path):
    expected = {"social": ["friends", "attributes"], "custom": ["friends"]}
    components = [ComponentSpec(models=[name], metadata_inputs=inputs) for name, inputs in expected.items()]
    release = Release(Manifest(id="id", feed="feed", components=components), ArtifactBundle({VOCABULARY: b"{}"}))
    save_release(store := ObjectStore(str(tmp_path)), release)
    assert load_metadata_inputs(store, "feed") == expected

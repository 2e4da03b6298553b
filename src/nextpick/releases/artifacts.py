"""Saves and loads releases. A release is an immutable directory with one feed's models and their manifest."""

import hashlib
import io
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from nextpick.features.pseudonyms import apply_key, get_key_id, hash_user_id
from nextpick.records.item_groups import GroupMember
from nextpick.releases.manifest import MANIFEST_FORMAT, UNKEYED_FORMAT, Manifest, migrate_manifest
from nextpick.storage.commit_log import CommitLog, decode_versioned
from nextpick.storage.object_store import CorruptDataError, ObjectStore, StoreError
from nextpick.storage.pseudonym_key import KEY_BYTES, KEY_PATH, load_or_create_key

if TYPE_CHECKING:
    import numpy as np  # Methods import it on demand, so that a rollback starts quickly.

READ_THREAD_COUNT = 2

MANIFEST = "manifest.json"
VOCABULARY = "vocabulary.json"
POPULAR_ITEMS = "popular.json"
RECENT_OBSERVATIONS = "observations.msgpack"  # only for a feed based on sessions
SESSION_COUNTS = "clicks.npy"  # by item index, the number of sessions that contain the item
ITEM_METADATA = "catalogue.json"
ITEM_VECTORS = "vectors.npy"  # one for each entry of ITEM_METADATA; absent if no item has a vector
MERGED_ITEMS = "groups.json"  # a `GroupMember` by item id; absent if no item has a group
USER_HISTORIES = "past"  # a directory of arrays with each user's interactions

# These are in the directory of a component.
ITEM_EMBEDDINGS = "items.npy"
STEP_GRAPH = "step.onnx"
SESSION_GRAPH = "session.onnx"
QUERY_GRAPH = "query.onnx"
RESCORE_GRAPH = "rescore.onnx"
FLOAT_SEARCH_GRAPH = "search.onnx"
INT8_SEARCH_GRAPH = "search-int8.onnx"
NEIGHBOURS = "neighbours.npy"
FREQUENT_ITEMS = "frequent.npy"  # the items with the highest mean score
SIMILARITIES, POPULARITY = "similarities.npy", "popularity.npy"  # with NEIGHBOURS, a `NeighbourTable`
SUCCESSORS, SUCCESSOR_BOOSTS = "successors.npy", "successor-boosts.npy"  # a `TransitionTable`, in fixed point
BOUND_GRAPH = "bounds.onnx"
WEIGHTS = "weights.npz"


class ArtifactBundle(dict[str, bytes]):
    """File contents by relative path."""

    def read_array(self, name: str) -> np.ndarray:
        """Return the .npy file `name` as a read-only array that shares the file's memory."""
        import numpy as np

        np.lib.format.read_magic(file := io.BytesIO(self[name]))
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(file)
        return np.frombuffer(self[name], dtype, offset=file.tell()).reshape(shape, order="F" if is_fortran else "C")

    def write_array(self, name: str, values: np.ndarray) -> None:
        import numpy as np

        np.save(buffer := io.BytesIO(), values, allow_pickle=False)
        self[name] = buffer.getvalue()

    def get_directory(self, name: str) -> ArtifactBundle:
        prefix = f"{name}/"
        return ArtifactBundle({path.removeprefix(prefix): self[path] for path in self if path.startswith(prefix)})

    def add_directory(self, name: str, files: ArtifactBundle) -> None:
        self.update({f"{name}/{path}": content for path, content in files.items()})

    def compute_checksums(self) -> dict[str, str]:
        return {name: _compute_checksum(content) for name, content in self.items()}


@dataclass
class Release:
    manifest: Manifest
    files: ArtifactBundle
    # The key of its pseudonyms, which is stored outside it. It is empty before the release is saved, and in format 1.
    user_key: bytes = field(default=b"", repr=False)

    def read_merged_items(self) -> dict[str, GroupMember]:
        """Return, by item id, the variants that training merged into one item for each group."""
        return msgspec.json.decode(self.files.get(MERGED_ITEMS, b"{}"), type=dict[str, GroupMember])


class _VocabularyUsers(msgspec.Struct):
    users: list[int] = []


def get_releases_directory(feed: str) -> str:
    return f"feeds/{feed}/releases"


def get_release_directory(feed: str, release_id: str) -> str:
    return f"{get_releases_directory(feed)}/{release_id}"


def open_revision_log(store: ObjectStore, feed: str, release_id: str) -> CommitLog[Manifest]:
    """Return the log of the manifests that supersede `MANIFEST`."""
    return CommitLog(store, f"{get_release_directory(feed, release_id)}/revisions", Manifest, MANIFEST_FORMAT)


def save_release(store: ObjectStore, release: Release) -> None:
    """Write `release`, applying the store's key to unkeyed pseudonyms.

    Workers read a release only once the rollout log names it, so they never see a partial write.
    """
    release.manifest.checksums = release.files.compute_checksums()
    manifest = msgspec.structs.replace(
        release.manifest, format=MANIFEST_FORMAT, revision=0, revision_directory="", revised_files=[]
    )
    files = ArtifactBundle(release.files)
    if get_pseudonyms(files):
        key = load_or_create_key(store, release.user_key)
        if not release.user_key:
            apply_user_key(files, key)
            manifest.checksums = manifest.checksums | {VOCABULARY: _compute_checksum(files[VOCABULARY])}
        elif release.user_key != key:
            raise StoreError(f"Release {manifest.id} has pseudonyms under a key other than the store's {KEY_PATH}.")
        manifest.user_key_id = get_key_id(key)
    for name, content in *files.items(), (MANIFEST, msgspec.json.format(msgspec.json.encode(manifest))):
        if not store.create_file(f"{get_release_directory(manifest.feed, manifest.id)}/{name}", content):
            raise StoreError(f"The store already has another release with the id {manifest.id}.")


def load_release(store: ObjectStore, feed: str, release_id: str) -> Release:
    manifest = load_manifest(store, feed, release_id)
    while True:
        try:
            return Release(manifest, load_files(store, manifest, manifest.checksums), load_user_key(store, manifest))
        except CorruptDataError:
            # A trainer may have committed a revision and deleted the files that it supersedes.
            if (latest_manifest := load_manifest(store, feed, release_id)).revision == manifest.revision:
                raise
            manifest = latest_manifest


def load_manifest(store: ObjectStore, feed: str, release_id: str) -> Manifest:
    """Return the manifest of the release's latest revision."""
    if (content := store.read_file(f"{get_release_directory(feed, release_id)}/{MANIFEST}")) is None:
        raise CorruptDataError(f"Release {release_id} is missing its file {MANIFEST}.")
    manifest = decode_versioned(content, Manifest, MANIFEST_FORMAT, f"The manifest of release {release_id}")
    revision_log = open_revision_log(store, feed, release_id)
    if revision := revision_log.get_last_number():
        manifest = revision_log.read_entry(revision) or manifest
    return migrate_manifest(manifest)


def load_files(store: ObjectStore, manifest: Manifest, names: Iterable[str]) -> ArtifactBundle:
    """Read the files `names` of the revision that `manifest` describes, and verify their checksums."""

    def read_file(name: str) -> tuple[str, bytes]:
        path = f"{manifest.revision_directory}/{name}" if name in manifest.revised_files else name
        if (content := store.read_file(f"{get_release_directory(manifest.feed, manifest.id)}/{path}")) is None:
            raise CorruptDataError(f"Release {manifest.id} is missing its file {path}.")
        if _compute_checksum(content) != manifest.checksums[name]:
            raise CorruptDataError(f"Release {manifest.id} is corrupt: {path} does not match its checksum.")
        return name, content

    with ThreadPoolExecutor(READ_THREAD_COUNT) as executor:  # Both reading and hashing release the GIL.
        return ArtifactBundle(executor.map(read_file, names))


def load_user_key(store: ObjectStore, manifest: Manifest) -> bytes:
    """Return the key of the release's pseudonyms, or an empty key if it needs none."""
    if not manifest.user_key_id:
        return b""
    key = store.read_file(KEY_PATH) or b""
    if len(key) != KEY_BYTES or get_key_id(key) != manifest.user_key_id:
        raise CorruptDataError(
            f"Release {manifest.id} needs the key with id {manifest.user_key_id} to look up its users, but "
            f"{KEY_PATH} in the store is {'another key' if key else 'missing'}. Restore that file, or train again."
        )
    return key


def get_pseudonyms(files: ArtifactBundle) -> list[int]:
    """Return `Vocabulary.users` from the vocabulary in `files`."""
    return msgspec.json.decode(files[VOCABULARY], type=_VocabularyUsers).users


def apply_user_key(files: ArtifactBundle, key: bytes) -> None:
    """Replace the unkeyed pseudonyms of the vocabulary in `files` with those under `key`."""
    vocabulary = msgspec.json.decode(files[VOCABULARY])
    vocabulary["users"] = [apply_key(unkeyed_hash, key) for unkeyed_hash in vocabulary["users"]]
    files[VOCABULARY] = msgspec.json.encode(vocabulary)


def find_release_users(store: ObjectStore, user_ids: Collection[str]) -> set[str]:
    """Return the `user_ids` that have a row in any readable release in `store`."""
    matched_ids: set[str] = set()
    for feed in store.list_directory("feeds"):
        for release_id in store.list_directory(get_releases_directory(feed)):
            with suppress(CorruptDataError):
                manifest = load_manifest(store, feed, release_id)
                if manifest.user_key_id or manifest.format == UNKEYED_FORMAT:
                    key = load_user_key(store, manifest)
                    pseudonyms = set(get_pseudonyms(load_files(store, manifest, [VOCABULARY])))
                    matched_ids.update(user_id for user_id in user_ids if hash_user_id(user_id, key) in pseudonyms)
    return matched_ids


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

"""Revisions, which remove user rows from a release without overwriting: new files, and a manifest that commits them."""

import secrets

import msgspec

from nextpick.releases.artifacts import (
    USER_HISTORIES,
    VOCABULARY,
    ArtifactBundle,
    get_release_directory,
    open_revision_log,
)
from nextpick.releases.manifest import Manifest
from nextpick.storage.object_store import ObjectStore

REVISION_PREFIX = "revision-"  # of a directory with the files of one revision


def save_revision(store: ObjectStore, manifest: Manifest, files: ArtifactBundle) -> bool:
    """Commit `manifest` as the revision after `manifest.revision`. Return False if another writer committed first.

    Unless `files` is empty, it must include every file in `manifest.revised_files`, which it supersedes.
    """
    directory = get_release_directory(manifest.feed, manifest.id)
    manifest = msgspec.structs.replace(manifest, revision=manifest.revision + 1)
    if files:
        manifest.revision_directory = f"{REVISION_PREFIX}{manifest.revision}-{secrets.token_hex(4)}"
        manifest.revised_files, manifest.checksums = list(files), manifest.checksums | files.compute_checksums()
    for name, content in files.items():
        store.create_file(f"{directory}/{manifest.revision_directory}/{name}", content)
    return open_revision_log(store, manifest.feed, manifest.id).append_entry(manifest.revision, manifest)


def delete_superseded_files(store: ObjectStore, manifest: Manifest) -> None:
    """Delete the files that the revision `manifest` replaces, and those of revisions that were never committed."""
    if not manifest.revision:
        return
    names = store.list_directory(directory := get_release_directory(manifest.feed, manifest.id))
    for name in names:
        # A directory with a higher number may belong to a revision that is being written.
        is_other_revision = name.startswith(REVISION_PREFIX) and name != manifest.revision_directory
        if is_other_revision and int(name.split("-")[1]) <= manifest.revision:
            store.delete_path(f"{directory}/{name}")
    if manifest.revised_files and VOCABULARY in names:
        # The vocabulary is deleted last, so that after a crash its presence shows that files may be left.
        for name in USER_HISTORIES, *(name for name in manifest.revised_files if name != VOCABULARY), VOCABULARY:
            store.delete_path(f"{directory}/{name}")

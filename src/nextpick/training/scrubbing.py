"""Removes erased users from every stored release, and migrates the user rows of format 1 releases."""

import logging
from functools import cached_property
from math import inf

import msgspec

from nextpick.config.model_specs import reads_users
from nextpick.config.settings import Settings
from nextpick.features.pseudonyms import get_key_id, hash_user_id
from nextpick.records.metadata import SideFeatures
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import MANIFEST_FORMAT, UNKEYED_FORMAT, Manifest
from nextpick.releases.revisions import delete_superseded_files, save_revision
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.history import History
from nextpick.storage.object_names import is_abandoned
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.pseudonym_key import load_or_create_key
from nextpick.training.feed_selection import is_unserved_model_feed
from nextpick.training.user_rows import list_user_files, reads_user_rows, remove_all_users, remove_users

log = logging.getLogger(__name__)


def scrub_releases(history: History, side_features: SideFeatures, settings: Settings) -> None:
    """Scrub each release directory of each feed in the store, whether or not the feed is configured or trained.

    A failure in one release is logged and does not stop the others. The next call retries it.
    """
    history.refresh()
    store = ObjectStore(settings.store)
    scrubber = _ReleaseScrubber(store, history, side_features, settings)
    for feed_name in store.list_directory("feeds"):
        for release_id in store.list_directory(artifacts.get_releases_directory(feed_name)):
            try:
                scrubber.scrub_release(feed_name, release_id)
            except Exception as error:
                log.error("Cannot remove erased users from release %s of feed %s: %s", release_id, feed_name, error)


class _ReleaseScrubber:
    def __init__(self, store: ObjectStore, history: History, side_features: SideFeatures, settings: Settings) -> None:
        self._store, self._history, self._settings = store, history, settings
        self._erasures, self._user_metadata = history.erasures, side_features.users

    def scrub_release(self, feed_name: str, release_id: str) -> None:
        directory = artifacts.get_release_directory(feed_name, release_id)
        if artifacts.MANIFEST not in self._store.list_directory(directory):
            # Either a trainer is still saving it, or a crash left it incomplete.
            if is_abandoned(release_id) and release_id not in RolloutLog(self._store, feed_name).read_state().releases:
                self._store.delete_path(directory)
            return
        # A concurrent trainer, which may have known fewer erasures, can commit its revision first.
        while self._is_outdated(manifest := artifacts.load_manifest(self._store, feed_name, release_id)):
            self._revise_release(manifest)
        delete_superseded_files(self._store, manifest)

    def _is_outdated(self, manifest: Manifest) -> bool:
        if manifest.format == UNKEYED_FORMAT:
            return reads_users(manifest.models)
        return bool(manifest.user_key_id) and manifest.scrubbed_erasure_count < self._erasures.count

    def _revise_release(self, manifest: Manifest) -> None:
        revised = msgspec.structs.replace(manifest, format=MANIFEST_FORMAT, scrubbed_erasure_count=self._erasures.count)
        if manifest.format == UNKEYED_FORMAT:
            files = self._migrate_user_files(manifest, revised)
        else:
            vocabulary_file = artifacts.load_files(self._store, manifest, [artifacts.VOCABULARY])
            key, files = artifacts.load_user_key(self._store, manifest), ArtifactBundle()
            if user_indices := self._find_erased_users(manifest, vocabulary_file, key):
                files = artifacts.load_files(self._store, manifest, list_user_files(manifest))
                remove_users(manifest, files, user_indices)
        if save_revision(self._store, revised, files) and files:
            log.info("Rewrote the user rows of release %s of feed %s", manifest.id, manifest.feed)

    def _migrate_user_files(self, manifest: Manifest, revised: Manifest) -> ArtifactBundle:
        """Return the user files of the format 1 release `manifest` in the current format, and update `revised`."""
        files = artifacts.load_files(self._store, manifest, list_user_files(manifest))
        if artifacts.get_pseudonyms(files):
            reads_rows = reads_user_rows(manifest, files)
            revised.omits_user_rows = reads_rows and is_unserved_model_feed(self._settings, manifest.feed)
            if revised.omits_user_rows or not reads_rows:
                remove_all_users(manifest, files)
            else:
                key = load_or_create_key(self._store)
                artifacts.apply_user_key(files, key)
                revised.user_key_id = get_key_id(key)
                remove_users(manifest, files, self._find_erased_users(manifest, files, key))
        deleted_paths = set(list_user_files(manifest)) - files.keys()
        revised.checksums = {path: value for path, value in manifest.checksums.items() if path not in deleted_paths}
        return files

    def _find_erased_users(self, manifest: Manifest, files: ArtifactBundle, key: bytes) -> set[int]:
        """Return the indices, from 1, of the users of the release who were erased after its data was read."""
        applied_count = max(manifest.data.erasure_count, manifest.scrubbed_erasure_count)
        erased, is_complete = self._erasures.get_pseudonyms(after=applied_count)
        user_indices = {user: index for index, user in enumerate(artifacts.get_pseudonyms(files), 1) if user >= 0}
        erased_indices = {user_indices[user] for user in erased & user_indices.keys()}
        if not is_complete:
            erased_indices |= self._infer_erased_users(manifest, files, user_indices, key)
        return erased_indices

    def _infer_erased_users(
        self, manifest: Manifest, files: ArtifactBundle, user_indices: dict[int, int], key: bytes
    ) -> set[int]:
        """Return the user indices to remove for erasures of version 0.1.0, which do not record a pseudonym.

        Such an erasure deleted the user from the history and the users topic, so the user is found by elimination.
        """
        ids_by_pseudonym = {hash_user_id(user_id, key): user_id for user_id in self._known_user_ids}
        erased, absent = set(), set()
        for pseudonym, index in user_indices.items():
            if pseudonym not in ids_by_pseudonym:
                absent.add(index)
            elif self._erasures.get_cutoff(ids_by_pseudonym[pseudonym], after=manifest.data.erasure_count) > 0:
                erased.add(index)
        # Absence is no evidence for a user who came from a source that is not available now.
        undecided: set[int] = set()
        if not manifest.data.history_entry:
            undecided = absent
        elif not self._user_metadata and (histories := files.get_directory(artifacts.USER_HISTORIES)):
            starts = histories.read_array("starts.npy")
            undecided = {index for index in absent if starts[index] == starts[index + 1]}
        if undecided:
            log.warning(
                "Release %s keeps %d users from an events file or user metadata, who cannot be matched to the "
                "erasures of version 0.1.0. Run `nextpick forget` again for the users erased since it was trained.",
                manifest.id,
                len(undecided),
            )
        return erased | (absent - undecided)

    @cached_property
    def _known_user_ids(self) -> set[str]:
        user_ids = self._history.spill_stored_events(inf).count_values("user_id")["user_id"]
        return {*user_ids.drop_nulls(), *self._user_metadata}

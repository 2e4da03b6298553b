"""Inspects what a store holds about users."""

from hashlib import blake2b
from pathlib import Path

from nextpick.config.settings import load_settings
from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import load_release
from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.training.scrubbing import scrub_releases


def compute_unkeyed_hash(user_id):
    return int.from_bytes(blake2b(user_id.encode(), digest_size=8).digest()) >> 1


def find_files_with_pseudonym(directory, pseudonym):
    """Return the files under `directory`/feeds that contain `pseudonym`, whether or not a manifest names them."""
    paths = (path for path in Path(directory, "feeds").rglob("*") if path.is_file())
    return [path for path in paths if str(pseudonym).encode() in path.read_bytes()]


def load_live_release(store, feed_name):
    return load_release(store, feed_name, RolloutLog(store, feed_name).read_state().live)


def scrub_store(url="store", user_metadata=None):
    side_features = SideFeatures({}, user_metadata or {})
    scrub_releases(History(ObjectStore(str(url))), side_features, load_settings({"store": str(url)}))

"""A stored release identifies its users by pseudonyms under the store's key."""

import pytest

from nextpick.recommender import Recommender
from nextpick.releases.artifacts import get_pseudonyms, save_release
from nextpick.storage.object_store import CorruptDataError, StoreError
from nextpick.storage.pseudonym_key import KEY_PATH
from tests.support.stored_users import compute_unkeyed_hash, find_files_with_pseudonym, load_live_release
from tests.support.synthetic_events import get_taste


@pytest.fixture
def stores(tmp_path, save_releases, for_you_release):
    return [save_releases(tmp_path / name, for_you_release).store for name in ("first", "second")]


def test_stores_have_different_pseudonyms(stores):
    first, second = (set(get_pseudonyms(load_live_release(store, "for_you").files)) for store in stores)
    assert len(first) == len(second) == 240
    assert not first & second


def test_store_identifies_a_user_without_the_unkeyed_hash(stores, tmp_path):
    assert not find_files_with_pseudonym(tmp_path / "first", compute_unkeyed_hash("user-2"))
    assert get_taste(Recommender.load(tmp_path / "first", "for_you").recommend(user_id="user-2").items[0]) == 2


def test_release_does_not_load_without_its_key(tmp_path, save_releases, for_you_release):
    save_releases(tmp_path, for_you_release).store.delete_path(KEY_PATH)
    with pytest.raises(CorruptDataError, match="keys/pseudonyms in the store is missing"):
        Recommender.load(tmp_path, "for_you")


def test_keyed_release_cannot_be_saved_under_another_key(stores):
    first, second = stores
    with pytest.raises(StoreError, match="a key other than the store's"):
        save_release(second, load_live_release(first, "for_you"))

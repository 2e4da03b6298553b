"""A new release has user rows only if a served feed reads them."""

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.data.session_chunks import spill_events
from nextpick.features.pseudonyms import hash_user_id
from nextpick.recommender import Recommender
from nextpick.records.metadata import SideFeatures
from nextpick.releases.artifacts import get_pseudonyms, load_release
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.pseudonym_key import KEY_PATH
from nextpick.training.feed_groups import train_feeds
from nextpick.training.results import Released
from tests.support.synthetic_events import START_TIME, generate_taste_events, get_taste, ignore_progress


def train_feed(directory, name, source, **overrides):
    settings = Settings(store=str(directory), device="cpu", **overrides)
    [result] = train_feeds({name: settings.get_feed(name)}, source, SideFeatures(), settings, ignore_progress)
    assert isinstance(result, Released), result
    return load_release(ObjectStore(str(directory)), name, result.release_id)


@pytest.mark.parametrize("feed_name", ["popular", "similar"], ids=["unserved", "based on items"])
def test_release_that_needs_no_user_rows_has_none(tmp_path, feed_name):
    release = train_feed(
        tmp_path, feed_name, spill_events([generate_taste_events()]), feeds={"similar": Feed(("popular",))}
    )
    assert (get_pseudonyms(release.files), release.files.get_directory("past")) == ([], {})


def test_newly_configured_feed_gets_user_rows_without_new_events(tmp_path):
    (history := History(ObjectStore(str(tmp_path)))).commit_events(generate_taste_events())
    train_feed(tmp_path, "itemknn", history)
    train_feed(tmp_path, "itemknn", history, feeds={"itemknn": Feed()})
    assert get_taste(Recommender.load(tmp_path, "itemknn").recommend(user_id="user-2").items[0]) == 2


@pytest.mark.parametrize("is_served", [True, False])
def test_strnn_starts_warm_from_a_stored_release(tmp_path, is_served):
    settings = {"feeds": {"strnn": Feed()} if is_served else {}, "gate_sessions": 20, "rollout": "direct"}
    (history := History(store := ObjectStore(str(tmp_path)))).commit_events(generate_taste_events(60))
    parent = train_feed(tmp_path, "strnn", history, **settings)
    history.commit_events(generate_taste_events(66, start_time=START_TIME + 200_000, seed=1))
    release = train_feed(tmp_path, "strnn", history, **settings)
    assert release.manifest.parent_id == parent.manifest.id
    expected = {hash_user_id(f"user-{index}", store.read_file(KEY_PATH)) for index in range(66)} if is_served else set()
    assert set(get_pseudonyms(release.files)) == expected
    assert get_pseudonyms(release.files)[:60] == get_pseudonyms(parent.files)

"""Each feed gives the stream, through its caches, the lists that it computes from scratch."""

import random
from copy import deepcopy

import msgspec
import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from nextpick.config.feeds import Feed
from nextpick.config.rules import Rules
from nextpick.releases import artifacts
from nextpick.releases.artifacts import ArtifactBundle
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.retrieval.neighbour_retriever import NeighbourTable
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from tests.support.serving import StreamHarness, View, load_pipeline
from tests.support.synthetic_events import (
    ITEM_COUNT,
    build_item_metadata,
    fit_candidate,
    generate_taste_events,
    make_interaction,
    train_release,
)

EVENT_TYPES = [*["view"] * 12, "cart", "cart", "purchase", "dislike", "like", "remove_from_cart", "impression"]
RULES = (
    {},
    {"where": {"brand": ["b0", "b1"]}},
    {"at_most": {"categories": 2}, "pins": ["item-3"]},
    {"exclude_bought": True},
)
USER_IDS = None, "user-0", "user-1", "new-user"


class ErasingHarness(StreamHarness):
    def __init__(self, release, erasures):
        self._erasures = erasures
        super().__init__(release, release.manifest.feed, online_ranker=False, feeds={release.manifest.feed: Feed()})

    def load_release(self, release):
        return LoadedRelease(release, self.settings, erasures=self._erasures)


class ScratchHarness(ErasingHarness):
    """Its queries have plain lists and no valid hidden state, so nothing that is cached applies to them."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        process_updates = self.feeds.process_updates
        self.feeds.process_updates = lambda updates: process_updates(
            [replace(each, session=[*each.session], profile=[*each.profile], appended_after=None) for each in updates]
        )


@pytest.fixture(scope="module")
def releases(for_you_release, ascending_release):
    """By feed name, two releases with different items."""
    events = generate_taste_events(40, seed=1).with_columns(event_type=pl.lit("purchase"))
    smaller = events.filter(events["item_id"] != "item-0")
    by_feed = {"for_you": [for_you_release, train_release(smaller, ["itemknn"], feed_name="for_you")]}
    for name in "similar", "bought_together":
        by_feed[name] = [train_release(each, feed_name=name, feeds={}) for each in (events, smaller)]
    return by_feed | {"next": [add_random_neighbours(ascending_release), ascending_release]}


def add_random_neighbours(release):
    release, files, rng = deepcopy(release), ArtifactBundle(), np.random.default_rng(0)
    neighbours = (1 + rng.random((ITEM_COUNT + 1, ITEM_COUNT)).argsort()[:, :9]).astype(np.int32)
    neighbours[0] = 0
    similarities, popularity = rng.random(neighbours.shape, np.float32), rng.random(ITEM_COUNT + 1, np.float32) / 100
    NeighbourTable(neighbours, similarities, popularity).write_files(files)
    release.files.add_directory("itemknn", files)
    release.manifest.components.append(ComponentSpec(models=["itemknn"]))
    return release


def generate_views(rng, start_seconds):
    """One user has most events, so that their profile and their session overflow. One event in ten is late."""
    for seconds in range(start_seconds, start_seconds + rng.randint(1, 25)):
        user_id = rng.choices(USER_IDS, [1, 8, 1, 1])[0]
        session_id, item = f"{user_id}-{rng.randrange(2)}", rng.choice([*range(ITEM_COUNT), "new-1", "new-2"])
        delay, event_type = rng.choice([0] * 18 + [30, 5000]), rng.choice(EVENT_TYPES)
        sent_user_id = user_id if rng.random() < 0.9 else None
        yield View(session_id, item, seconds - delay, None, sent_user_id, event_type, None, rng.choice([None, "de"]))


def apply_change(change, rng, harnesses, feed_releases, erasures):
    number = rng.randrange(ITEM_COUNT)
    availability = rng.choice([{"available": False}, {"markets": {"de": {"available": False}}}])
    release, rules, user_id = rng.choice(feed_releases), rng.choice(RULES), rng.choice(USER_IDS[2:])
    if change == "erasure":
        erasures.add_erasure([user_id])
    for harness in harnesses:
        if change == "swap":
            harness.install_releases(harness.load_release(release))
        elif change == "rules":
            harness.router.set_rules(msgspec.convert(rules, Rules))
        elif change == "availability":
            harness.catalogue.put_item(build_item_metadata(number, **availability))
        elif change == "group":
            harness.catalogue.put_item(build_item_metadata(number, group_id="group"))
        elif change == "new item":
            harness.catalogue.put_item(build_item_metadata(number, item_id=f"item-new-{1 + number % 2}"))
            harness.match_new_items()
        elif change == "erasure" and user_id in harness.profiles:
            harness.router.evict_cache_entry(harness.profiles.pop(user_id))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("feed_name", ["for_you", "similar", "bought_together", "next"])
def test_stream_lists_equal_lists_from_scratch(releases, feed_name, seed, tmp_path):
    rng, erasures = random.Random(seed), ErasureLog(ObjectStore(str(tmp_path)))
    harnesses = [cls(releases[feed_name][0], erasures) for cls in (ErasingHarness, ScratchHarness)]
    for harness in harnesses:
        harness.describe_all_items()
    # A hidden state keeps the proxy or the sibling that each earlier event had, so only the other feeds follow those.
    changes = [None, None, "swap", "rules", "availability", "erasure", *["group", "new item"] * (feed_name != "next")]
    for start_seconds in range(0, 1000, 25):
        views = list(generate_views(rng, start_seconds))
        actual, expected = (harness.send_views(*views) for harness in harnesses)
        assert [record.items for record in actual] == [record.items for record in expected]
        for record, expected_record in zip(actual, expected, strict=True):
            assert record.scores == pytest.approx(expected_record.scores, abs=2e-3)
        apply_change(rng.choice(changes), rng, harnesses, releases[feed_name], erasures)


def test_ensemble_advances_its_recurrent_model_by_one_step_for_each_event(releases, monkeypatch):
    harness = StreamHarness(releases["next"][0])
    harness.send_views(*(("session", item, item) for item in range(10)))
    hidden_states, step_counts = harness.live.ensemble.components[0].encoder.hidden_states, []
    run_steps = hidden_states.run_steps
    monkeypatch.setattr(
        hidden_states, "run_steps", lambda steps, *rest: step_counts.append(len(steps)) or run_steps(steps, *rest)
    )
    harness.send_views(("session", 10, 10), ("session", 11, 11))
    assert step_counts == [2]


def test_freed_profile_leaves_the_history_cache(for_you_release):
    harness = StreamHarness(for_you_release, "for_you")
    harness.send_views(View("session", 1, user_id="user-0"))
    assert harness.live.user_histories.cache.size_bytes > 0
    harness.router.evict_cache_entry(harness.profiles["user-0"])
    assert harness.live.user_histories.cache.size_bytes == 0


def test_neighbour_tables_score_as_the_graph_of_an_earlier_version(monkeypatch):
    candidate, rng = fit_candidate(generate_taste_events(40), ["itemknn"]), random.Random(0)
    sparse = candidate.finalize_release()
    monkeypatch.setattr("nextpick.models.common.neighbours.NeighbourModel.is_sum_of_similarities", False)
    dense = candidate.finalize_release()
    assert f"itemknn/{artifacts.QUERY_GRAPH}" in dense.files.keys() - sparse.files.keys()
    sessions = [
        [make_interaction(f"item-{item}", event_type=rng.choice(["view", "view", "dislike"])) for item in items]
        for items in (rng.sample(range(ITEM_COUNT), rng.randint(1, 12)) for _ in range(60))
    ]
    actual, expected = (
        load_pipeline(release).recommend_batch(list(map(RecommendationQuery, sessions)), ITEM_COUNT)
        for release in (sparse, dense)
    )
    np.testing.assert_allclose(actual.scores, expected.scores, atol=1e-5)
    assert actual.models == expected.models

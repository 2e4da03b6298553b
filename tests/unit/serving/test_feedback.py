"""Negative events, passive events and purchases, from the stream to the list."""

import random
from copy import deepcopy

import msgspec
import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.feeds import Feed
from nextpick.config.settings import Cooldown
from nextpick.releases import artifacts
from nextpick.serving.batches import RecommendationQuery
from tests.support.serving import StreamHarness, View, load_pipeline, recommend_item_ids
from tests.support.synthetic_events import (
    START_TIME,
    generate_taste_events,
    get_taste,
    make_interaction,
    train_release,
)

DAY = 86400


@pytest.fixture(scope="module")
def sequence_release():
    return train_release(generate_taste_events(user_count=120), ["gru"])


@pytest.fixture(scope="module")
def rated_events():
    rng = random.Random(0)
    events = generate_taste_events()
    return events.with_columns(
        rating=pl.Series([rng.choice([1, 3, 4, 5, 5]) for _ in range(events.height)], dtype=pl.Float64)
    )


@pytest.fixture(scope="module")
def rated_release(rated_events):
    return train_release(rated_events, feed_name="for_you", feeds={})


@pytest.fixture(params=["next", "for_you", "no release"])
def create_harness(request, sequence_release, for_you_release):
    def create_harness(exclude="current", **settings):
        feed = "for_you" if request.param == "for_you" else "next"
        release = {"next": sequence_release, "for_you": for_you_release}.get(request.param)
        harness = StreamHarness(release, feed, feeds={feed: Feed(exclude=exclude)}, **settings)
        harness.add_trending_items([f"item-{number}" for number in range(10, 20)])
        return harness

    return create_harness


def send_events(harness, *events, session_id="s", user_id="u", start=0):
    """Send each (item, event type, rating), a second apart, and return the last list."""
    views = [View(session_id, item, start + n, None, user_id, *rest) for n, (item, *rest) in enumerate(events)]
    return harness.send_views(*views)[-1].items


def count_taste(item_ids, taste):
    return sum(get_taste(item_id) == taste for item_id in item_ids)


@pytest.mark.parametrize("event_type", ["dislike", "refund", "RemoveFromCart", "purchase", "Order Completed"])
def test_item_is_withheld_after_negative_event_or_purchase(create_harness, event_type):
    assert "item-10" in send_events(create_harness(), (10,), (11,))
    assert "item-10" not in send_events(create_harness(), (10,), (10, event_type), (11,))


def test_rating_below_zero_withholds_item(create_harness):
    assert "item-10" not in send_events(create_harness(), (10, "rate", -1), (11,))


@pytest.mark.parametrize("event_type", ["dislike", "purchase"])
def test_exclude_none_withholds_nothing(create_harness, event_type):
    assert "item-10" in send_events(create_harness("none", count=60), (10,), (10, event_type), (11,))


@pytest.mark.parametrize("event_type", ["dislike", "purchase"])
def test_item_stays_withheld_after_its_event_leaves_window(create_harness, event_type):
    views = [(11 + n % 3,) for n in range(260)]
    assert "item-10" not in send_events(create_harness(count=60), (10,), (10, event_type), *views)


def test_view_does_not_undo_dislike(create_harness):
    assert "item-10" not in send_events(create_harness(), (10, "dislike"), (10,), (11,))


def test_adding_to_cart_again_undoes_removal(create_harness):
    assert "item-10" in send_events(create_harness(), (10, "remove_from_cart"), (10, "add_to_cart"), (11,))


def test_zero_cooldown_withholds_no_purchase(create_harness):
    assert "item-10" in send_events(create_harness(purchase_cooldown=Cooldown(0)), (10, "purchase"), (11,))


@pytest.mark.parametrize(("days", "is_recommended"), [(29, False), (31, True)])
def test_purchase_in_profile_is_withheld_until_cooldown_ends(for_you_release, days, is_recommended):
    harness = StreamHarness(for_you_release, "for_you", feeds={"for_you": Feed(exclude="current")})
    send_events(harness, (10, "purchase"))
    assert ("item-10" in send_events(harness, (11,), session_id="t", start=days * DAY)) == is_recommended


def test_login_moves_archived_dislike_to_profile(for_you_release):
    harness = StreamHarness(for_you_release, "for_you", feeds={"for_you": Feed(exclude="current")}, count=60)
    send_events(harness, (10, "dislike"), *[(11,)] * 50, user_id=None)
    send_events(harness, (12,), start=100)
    assert "item-10" not in send_events(harness, (13,), session_id="t", start=DAY)


def test_exclude_seen_holds_for_long_history(for_you_release):
    harness = StreamHarness(for_you_release, "for_you", feeds={"for_you": Feed()}, count=60)
    send_events(harness, *((n,) for n in range(50)), *((f"other-{n}",) for n in range(1000)))
    item_ids = send_events(harness, (50,), session_id="t", start=DAY)
    assert {item_id for item_id in item_ids if "other" not in item_id} == {f"item-{n}" for n in range(51, 60)}


@pytest.mark.parametrize("feed", ["next", "for_you"])
def test_dislike_lowers_similar_items(feed, sequence_release, for_you_release):
    def compute_mean_rank(*dislikes):
        release = sequence_release if feed == "next" else for_you_release
        harness = StreamHarness(release, feed, feeds={feed: Feed()}, count=55)
        item_ids = send_events(harness, (20,), (10,), (21,), (11,), *dislikes)
        ranks = {item_id: rank for rank, item_id in enumerate(item_ids) if item_id not in ("item-12", "item-13")}
        return np.mean([ranks.get(f"item-{n}", 55) for n in range(14, 20)])

    assert compute_mean_rank((12, "dislike"), (13, "dislike")) > compute_mean_rank() + 3


@pytest.mark.parametrize("feed", ["next", "for_you"])
def test_visitor_with_only_dislikes_gets_other_popular_items(feed, sequence_release, for_you_release):
    harness = StreamHarness(sequence_release if feed == "next" else for_you_release, feed, feeds={feed: Feed()})
    harness.add_trending_items([f"item-{number}" for number in range(10, 20)] * 5)
    item_ids = send_events(harness, (10, "dislike"), (11, "dislike"), (12, "dislike"))
    assert (len(item_ids), count_taste(item_ids, 1)) == (20, 0)


@pytest.mark.parametrize(("rating", "expected_count"), [(1, 0), (5, 7)])
def test_ratings_in_lower_part_of_scale_are_negative(rated_release, rating, expected_count):
    harness = StreamHarness(rated_release, "for_you", feeds={"for_you": Feed()}, count=10)
    assert count_taste(send_events(harness, *((n, "rate", rating) for n in (10, 11, 12))), 1) == expected_count


def test_low_ratings_are_negative_for_release_in_format_1(rated_release):
    release = deepcopy(rated_release)
    vocabulary = msgspec.json.decode(release.files[artifacts.VOCABULARY])
    del vocabulary["negative_below"], vocabulary["rating_range"]
    release.files[artifacts.VOCABULARY] = msgspec.json.encode(vocabulary)
    harness = StreamHarness(release, "for_you", feeds={"for_you": Feed()}, count=10)
    assert count_taste(send_events(harness, *((n, "rate", 1) for n in (10, 11, 12))), 1) == 0


def test_low_rating_is_no_trend(rated_release):
    harness = StreamHarness(rated_release, "for_you", feeds={"for_you": Feed()})
    harness.send_views(View("s", 10, rating=1), View("t", 11, rating=5))
    assert harness.counts.get_ranking() == [("item-11", 1)]


def test_low_rating_in_stored_history_is_withheld(rated_release, rated_events):
    row = rated_events.filter(rating=1).row(0, named=True)
    pipeline = load_pipeline(rated_release, feeds={"for_you": Feed(exclude="current")})
    assert row["item_id"] not in recommend_item_ids(pipeline, [RecommendationQuery([], row["user_id"])], 60)[0]


def test_similar_feed_does_not_follow_disliked_item(for_you_release):
    release = deepcopy(for_you_release)
    release.manifest.feed = "similar"
    harness = StreamHarness(release, "similar", feeds={"similar": Feed()}, count=5)
    assert count_taste(send_events(harness, (20,), (10, "dislike")), 2) == 5


@pytest.mark.parametrize("event_type", ["dislike", "impression"])
def test_event_that_is_not_positive_is_no_trend(event_type):
    harness = StreamHarness()
    harness.send_views(*(View(f"s{n}", 10, event_type=event_type) for n in range(150)), View("t", 11))
    assert harness.request_items() == ["item-11"]


@pytest.mark.parametrize("event_type", ["dislike", "impression"])
def test_event_that_is_not_positive_is_no_online_case(ascending_release, event_type):
    harness = StreamHarness(ascending_release, shadow_percent=100)
    harness.install_releases(harness.live, shadow=harness.load_release(ascending_release))
    send_events(harness, (1,), (2, event_type))
    harness.router.shadow.score_pending_cases(is_idle=True)
    assert harness.router.drain_metrics() == []


def test_negative_event_is_not_counted(ascending_release):
    harness = StreamHarness(ascending_release)
    send_events(harness, (1,), ("new", "dislike"))
    assert harness.counts.get_ranking() == [("item-1", 1)]


def test_passive_event_is_answered_with_unchanged_list(create_harness):
    harness = create_harness("seen")
    before = send_events(harness, (10,), (11,))
    assert send_events(harness, *((n, "impression") for n in range(60)), start=5) == before


def test_passive_event_does_not_extend_session():
    views = View("s", 1), View("s", 2, 1000, event_type="impression"), View("s", 3, 2000)
    assert [record.session_length for record in StreamHarness().send_views(*views)] == [1, 1, 1]


def test_spellings_of_one_level_give_same_history(for_you_release):
    session = [make_interaction(name, event_type=name) for name in ("AddToCart", "cart", "transaction", "other")]
    history = load_pipeline(for_you_release).release.build_user_history(RecommendationQuery(session))
    assert history == {"AddToCart": 2, "cart": 2, "transaction": 3, "other": 1}


EVENT_TYPES = st.sampled_from(["view", "view", "view", "cart", "dislike", "purchase", "impression"])


@given(st.lists(st.tuples(st.integers(0, 8), EVENT_TYPES), min_size=1, max_size=60), st.integers(0, 60))
def test_stream_and_request_give_same_scores(ascending_release, events, split_index):
    harness = StreamHarness(ascending_release, count=60)
    views = [View("s", item, n, event_type=event_type) for n, (item, event_type) in enumerate(events)]
    record = [*harness.send_views(*views[:split_index]), *harness.send_views(*views[split_index:])][-1]
    session, [variant] = harness.sessions["s"], harness.router.variants
    for snapshot in None, variant.take_snapshot(session, session):
        query = RecommendationQuery(session.get_interactions(), archives=[session.archive], snapshot=snapshot)
        ranked = variant.pipeline.recommend_batch([query], 60)
        assert set(ranked.item_ids.ids[ranked.item_indices[0]]) - {""} == set(record.items)
        np.testing.assert_allclose(ranked.scores[0, : len(record.scores)], record.scores, atol=2e-3)


def test_sequence_model_reads_whole_session_in_feed_based_on_user(sequence_release):
    harness = StreamHarness(sequence_release, feeds={"next": Feed(based_on="user")})
    session = [make_interaction(f"item-{item}", START_TIME + n) for n, item in enumerate([10, 20, 30])]
    assert send_events(harness, (10,), (20,), (30,)) == harness.request_items(*session, count=20)

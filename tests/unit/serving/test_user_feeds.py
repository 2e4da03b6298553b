from copy import deepcopy

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.recommender import Recommender
from nextpick.serving.batches import RecommendationQuery
from tests.support.serving import StreamHarness, View, load_pipeline, recommend_item_ids
from tests.support.synthetic_events import generate_taste_events, get_taste, make_interaction


@pytest.fixture
def harness(for_you_release):
    return StreamHarness(for_you_release, "for_you", feeds={"for_you": Feed()}, count=3)


def send_view(harness, session_id, item, user_id=None):
    [record] = harness.send_views(View(session_id, item, user_id=user_id))
    return record


def get_tastes(record):
    return set(map(get_taste, record.items))


def test_trained_user_gets_unseen_items_of_their_taste_at_first_event(harness):
    record = send_view(harness, "s", "unknown", "user-2")
    assert (record.feed, record.model, get_tastes(record)) == ("for_you", "als+itemknn", {2})
    assert not set(generate_taste_events().filter(user_id="user-2")["item_id"]) & set(record.items)


def test_profile_carries_across_sessions_and_follows_new_events(harness):
    for item in 10, 11:
        send_view(harness, "phone", item, "new user")
    assert get_tastes(send_view(harness, "laptop", "unknown", "new user")) == {1}
    assert get_tastes([send_view(harness, "laptop", item, "new user") for item in range(40, 46)][-1]) == {4}


def test_login_adds_anonymous_session_to_profile(harness):
    assert get_tastes([send_view(harness, "s", item) for item in (30, 31)][-1]) == {3}
    record = send_view(harness, "s", "unknown", "first")
    assert (record.session_length, get_tastes(record)) == (3, {3})
    assert get_tastes(send_view(harness, "elsewhere", "unknown", "first")) == {3}


def test_second_account_on_device_inherits_nothing(harness):
    for item in 30, 31:
        send_view(harness, "s", item, "first")
    record = send_view(harness, "s", 50, "second")
    assert (record.session_length, get_tastes(record)) == (1, {5})
    assert [interaction.item_id for interaction in harness.profiles["second"].get_interactions()] == ["item-50"]


def test_exclude_bought_covers_purchases_in_stored_history(for_you_release):
    bought = generate_taste_events().filter(user_id="user-2", event_type="purchase")["item_id"].item()
    recommender = Recommender(for_you_release, Settings(feeds={"for_you": Feed(exclude="none")}))
    assert bought in recommender.recommend(user_id="user-2", count=10).items
    assert bought not in recommender.recommend(user_id="user-2", rules={"exclude_bought": True}).items


def test_similar_feed_reads_only_item_in_view(for_you_release):
    release = deepcopy(for_you_release)
    release.manifest.feed = "similar"
    session = [make_interaction(item_id) for item_id in ("item-1", "item-2", "item-33")]
    queries = [RecommendationQuery(session, "user-0"), RecommendationQuery(session[-1:])]
    after_others, alone = recommend_item_ids(load_pipeline(release), queries, 9)
    assert after_others == alone and sorted(alone) == [f"item-{n}" for n in range(30, 40) if n != 33]


def test_explanation_names_users_items_of_same_taste_by_title(for_you_release):
    recommender = Recommender(for_you_release, Settings())
    recommender.describe([{"item_id": "item-10", "title": "Tent"}])
    response = recommender.recommend(["item-10", "item-40", "item-41"], count=17, explain=True)
    strongest = {(get_taste(item), why[0].title) for item, why in zip(response.items, response.why, strict=True)}
    assert strongest == {(1, "Tent"), (4, "item-40"), (4, "item-41")}
    assert all(0.5 < sum(explanation.weight for explanation in why) < 1 for why in response.why)


def test_chunked_batch_keeps_query_order_and_pins_outside_release(for_you_release):
    recommender = Recommender(for_you_release, Settings(explore=0))
    recommender.describe([{"item_id": "promotion"}])
    sessions = [[f"item-{n % 6 * 10 + k}" for k in range(1 + n % 4)] for n in range(600)]
    responses = recommender.recommend_many(sessions, count=3, rules={"pins": ["promotion"]})
    assert [response.items[0] for response in responses] == ["promotion"] * 600
    assert [get_taste(response.items[1]) for response in responses] == [n % 6 for n in range(600)]

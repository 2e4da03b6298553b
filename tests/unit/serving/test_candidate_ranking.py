import random

import msgspec
import pytest

from nextpick.config.feeds import Feed
from nextpick.serving.request_handling import answer_requests, resolve_request
from nextpick.serving.requests import RankRequest
from tests.support.serving import StreamHarness
from tests.support.synthetic_events import (
    ITEM_COUNT,
    build_item_metadata,
    generate_taste_events,
    get_taste,
    train_release,
)

ALL_ITEM_IDS = [f"item-{number}" for number in range(ITEM_COUNT)]


def rank_batch(harness, *requests):
    is_based_on_user = harness.router.feed.based_on == "user"
    batch = [
        resolve_request(msgspec.convert(each, RankRequest), 1800, is_based_on_user=is_based_on_user)
        for each in requests
    ]
    responses = answer_requests(harness.router.get_pipeline(), batch, 20)
    for response in responses:
        assert len(response.scores) == len(response.items) and response.scores == sorted(response.scores, reverse=True)
    return [response.items for response in responses]


def rank_items(harness, candidates, **fields):
    return rank_batch(harness, {"candidates": candidates} | fields)[0]


@pytest.fixture
def harness(ascending_release):
    return StreamHarness(ascending_release, explore=0).describe_all_items()


def test_order_equals_the_recommendations(harness):
    expected = [*harness.request_items(7, count=ITEM_COUNT), "item-7"]
    assert rank_items(harness, ALL_ITEM_IDS, item_id="item-7") == expected


def test_unknown_ids_come_last_in_the_callers_order(harness):
    item_ids = rank_items(harness, ["z", "item-30", 5, "item-8", "", "z", "5", "item-8"], item_id="item-7")
    assert item_ids == ["item-8", "item-30", "z", "5", ""]


@pytest.mark.parametrize("has_release", [True, False])
def test_each_candidate_is_returned_once(ascending_release, has_release):
    harness, rng = StreamHarness(ascending_release if has_release else None).describe_all_items(), random.Random(0)
    rules = {"pins": ["item-1", "x"], "at_most": {"brand": 2}, "where": {"price": {"max": 40}}}
    population = [*ALL_ITEM_IDS, "x", "y", "null"]
    requests = [
        {"candidates": rng.choices(population, k=size), "items": rng.sample(population, size % 3), "rules": rules}
        for size in [*range(20), 1000]
    ]
    for request, item_ids in zip(requests, rank_batch(harness, *requests), strict=True):
        assert sorted(item_ids) == sorted(set(request["candidates"]))


def test_new_item_ranks_with_its_proxy(harness):
    harness.catalogue.put_item(build_item_metadata(8, title="Unique lantern"))
    harness.catalogue.put_item(build_item_metadata(8, item_id="new", title="Unique lantern"))
    harness.match_new_items()
    assert set(rank_items(harness, ["x", *ALL_ITEM_IDS, "new"], item_id="item-7")[:2]) == {"item-8", "new"}


def test_sold_out_item_follows_the_available_ones(harness):
    harness.catalogue.withdraw_item("item-8")
    assert rank_items(harness, ["x", "item-8", "item-30"], item_id="item-7") == ["item-30", "item-8", "x"]


def test_pin_comes_first_only_if_it_is_a_candidate(harness):
    rules = {"pins": ["item-2", "item-30"]}
    assert rank_items(harness, ["item-8", "item-30"], item_id="item-7", rules=rules) == ["item-30", "item-8"]


def test_trending_items_come_first_with_no_release():
    harness = StreamHarness()
    harness.send_views(("a", 1), ("b", 2), ("c", 2))
    assert rank_items(harness, ["y", "item-1", "x", "item-2"]) == ["item-2", "item-1", "y", "x"]


def test_user_feed_ranks_the_users_taste_first(for_you_release):
    item_ids = rank_items(StreamHarness(for_you_release, "for_you"), ALL_ITEM_IDS, user_id="user-2")
    assert set(map(get_taste, item_ids[:4])) == {2}


@pytest.mark.parametrize("combine", ["weighted", "switching", "cascade"])
def test_ensemble_ranks_similar_items_first(combine):
    feeds = {"mine": Feed(("itemknn", "als"), combine, based_on="item")}
    harness = StreamHarness(train_release(generate_taste_events(), feed_name="mine", feeds=feeds), "mine", feeds=feeds)
    assert set(map(get_taste, rank_items(harness, ALL_ITEM_IDS, item_id="item-35")[:5])) == {3}


def test_active_online_ranker_orders_its_best_items(harness):
    pipeline = harness.router.get_pipeline()
    harness.send_views(*((f"s{number}", item) for number in range(20) for item in (7, 40)))
    pipeline.ranker._model.gain.is_active = True
    expected = harness.request_items(7, count=20)
    assert rank_items(harness, ALL_ITEM_IDS, item_id="item-7")[:20] == expected


def test_active_online_ranker_lifts_the_sibling_of_its_best_item(harness):
    harness.activate_ranker()
    for number in 24, 50:
        harness.catalogue.put_item(build_item_metadata(number, group_id="g"))
    [best_id] = harness.request_items(7, count=1)
    [sibling_id] = {"item-24", "item-50"} - {best_id}
    assert rank_items(harness, ["item-8", sibling_id], item_id="item-7") == [sibling_id, "item-8"]


def test_exploration_does_not_change_a_ranking(ascending_release):
    harness = StreamHarness(ascending_release, explore=0.5).describe_all_items().activate_ranker()
    harness.catalogue.put_item({"item_id": "new"})
    harness.match_new_items()
    assert {rank_items(harness, ["new", *ALL_ITEM_IDS], item_id="item-7")[-2] for _ in range(10)} == {"new"}

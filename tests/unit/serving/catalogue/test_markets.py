import pytest

from nextpick.serving.batches import RecommendationQuery
from tests.support.catalogue_serving import put_items, request_numbers
from tests.support.serving import StreamHarness, View, parse_item_numbers, recommend_item_ids
from tests.support.synthetic_events import ITEM_COUNT, make_interaction


def set_overrides(harness, numbers, **overrides):
    return put_items(harness, numbers, lambda number: {"markets": {"DE": overrides}})


@pytest.fixture
def harness(ascending_release):
    return StreamHarness(ascending_release).describe_all_items()


def test_stream_uses_market_of_each_event(harness):
    set_overrides(harness, [4], available=False)
    markets = "de", None, "De", "fr"
    records = harness.send_views(*(View(f"s{n}", 3, market=market) for n, market in enumerate(markets)))
    assert ["item-4" in record.items for record in records] == [False, True, False, True]
    assert [len(record.items) for record in records] == [20] * 4


def test_item_can_be_available_in_one_market_only(harness):
    put_items(harness, [4], lambda number: {"available": False, "markets": {"de": {"available": True}}})
    assert [4 in request_numbers(harness, 3, market=market) for market in ("dE", "fr", None)] == [True, False, False]


def test_removed_override_no_longer_applies(harness):
    assert 4 not in request_numbers(set_overrides(harness, [4], available=False), 3, market="de")
    assert 4 in request_numbers(harness.describe_all_items(), 3, market="de")


def test_filter_reads_market_price(harness):
    set_overrides(harness, [1], price=99)
    set_overrides(harness, [50], price=1)
    set_overrides(harness, [2], brand="other")
    rules = {"where": {"price": {"max": 2}}}
    assert sorted(request_numbers(harness, 30, market="de", rules=rules)) == [0, 2, 50]
    assert sorted(request_numbers(harness, 30, rules=rules)) == [0, 1, 2]


def test_boost_reads_attribute_that_only_a_market_has(harness):
    plain = request_numbers(harness, 3)
    rules = {"boosts": [{"where": {"on_sale": True}, "by": 10}]}
    set_overrides(harness, [plain[7]], on_sale=True)
    assert request_numbers(harness, 3, market="de", rules=rules)[0] == plain[7]
    assert request_numbers(harness, 3, rules=rules) == plain


def test_cap_reads_market_attribute(harness):
    set_overrides(harness, range(ITEM_COUNT), brand="one")
    rules = {"at_most": {"brand": 1}}
    assert [len(request_numbers(harness, 3, market=market, rules=rules)) for market in ("de", None)] == [1, 3]


def test_pin_that_is_sold_out_in_market_is_skipped(harness):
    set_overrides(harness, [40], available=False)
    rules = {"pins": ["item-40"]}
    assert 40 not in request_numbers(harness, 3, market="de", rules=rules)
    assert request_numbers(harness, 3, rules=rules)[0] == 40


@pytest.mark.parametrize("has_release", [True, False])
def test_backfill_has_only_items_of_market(ascending_release, has_release):
    harness = StreamHarness(ascending_release if has_release else None).describe_all_items()
    set_overrides(harness, range(5, ITEM_COUNT), available=False).add_trending_items(["item-9"] * 3)
    assert sorted(request_numbers(harness, market="de")) == [0, 1, 2, 3, 4]


def test_exploration_skips_item_that_is_sold_out_in_market(harness):
    fields = {"title": "Thing 3", "markets": {"de": {"available": False}}}
    put_items(harness, [100], lambda number: fields).match_new_items()
    assert [100 in request_numbers(harness, 3, count=20, market=market) for market in ("de", "fr")] == [False, True]


def test_invented_market_shares_default_rules(harness):
    pipeline = set_overrides(harness, [4], available=False).router.get_pipeline()
    compiled = [pipeline.get_compiled_rules(RecommendationQuery([], market=each), None) for each in (None, "xx", "de")]
    assert compiled[0] is compiled[1] is not compiled[2]


def test_mixed_batch_equals_separate_queries(harness):
    pipeline = set_overrides(harness, range(0, ITEM_COUNT, 2), available=False).router.get_pipeline()
    sessions = [[make_interaction(f"item-{n}", event_type="view" if n % 3 else "dislike")] for n in range(12)]
    queries = [RecommendationQuery(each, market="de" if n % 2 else None) for n, each in enumerate(sessions)]
    lists = recommend_item_ids(pipeline, queries, 10)
    assert lists == [recommend_item_ids(pipeline, [query], 10)[0] for query in queries]
    assert all(number % 2 for item_ids in lists[1::2] for number in parse_item_numbers(item_ids))

from collections import Counter

import msgspec
import pytest

from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from nextpick.recommender import Recommender
from tests.support.serving import StreamHarness, parse_item_numbers
from tests.support.synthetic_events import build_item_metadata, make_interaction


@pytest.fixture
def harness(ascending_release):
    return StreamHarness(ascending_release).describe_all_items()


@pytest.mark.parametrize("has_release", [True, False])
def test_unavailable_item_is_not_recommended_until_it_returns(ascending_release, has_release):
    harness = StreamHarness(ascending_release if has_release else None).describe_all_items()
    harness.send_views(*((f"s{n}", item) for n in range(3) for item in (4, 5)))
    assert {"item-4", "item-5"} <= set(harness.send_views(("a", 3))[0].items)
    harness.catalogue.put_item(build_item_metadata(4, available=False))
    harness.catalogue.withdraw_item("item-5")
    for record in harness.send_views(("b", 3), ("c", "unknown")):
        assert len(record.items) == 20 and not {"item-4", "item-5"} & set(record.items)
    harness.catalogue.put_item(build_item_metadata(5))
    assert "item-5" in harness.send_views(("d", 4))[0].items


@pytest.mark.parametrize(
    ("where", "eligible"),
    [
        ({"categories": ["c1", "c4"]}, [*range(10, 20), *range(40, 50)]),
        ({"price": {"min": 20, "max": 22.5}}, [20, 21, 22]),
        ({"brand": "b1", "price": {"max": 11}}, [1, 4, 7, 10]),
        ({"categories": {"not": ["c0", "c1", "c2", "c3", "c4"]}}, list(range(50, 60))),
        ({"price": "7"}, [7]),
        ({"colour": "red"}, []),
    ],
)
def test_filter_keeps_exactly_eligible_items_in_model_order(harness, where, eligible):
    expected = [number for number in parse_item_numbers(harness.request_items(3, count=100)) if number in eligible]
    assert parse_item_numbers(harness.request_items(3, count=100, where=where)) == expected
    assert sorted(parse_item_numbers(harness.request_items("unknown", count=100, where=where))) == eligible


def test_at_most_caps_each_category(harness):
    numbers = parse_item_numbers(harness.request_items(3, count=6, at_most={"categories": 1}))
    assert numbers[0] == 4 and Counter(number // 10 for number in numbers) == dict.fromkeys(range(6), 1)


def test_boost_divides_rank(harness):
    plain = harness.request_items(3)
    boost = {"where": {"item_id": plain[7]}, "by": 5}
    assert harness.request_items(3, boosts=[boost]) == [plain[0], plain[7], *plain[1:7], *plain[8:]]


def test_pins_come_first_unless_withdrawn_or_excluded(harness):
    harness.catalogue.withdraw_item("item-31")
    harness.catalogue.put_item({"item_id": "promo"})
    plain = harness.request_items(3)
    assert harness.request_items(3, pins=["item-31", "promo", "item-3", "item-4"])[:3] == ["promo", *plain[:2]]


@pytest.mark.parametrize("has_catalogue", [True, False])
def test_pin_of_unknown_id_is_not_served(ascending_release, has_catalogue):
    harness = StreamHarness(ascending_release)
    if has_catalogue:
        harness.catalogue.put_item(build_item_metadata(1))
    assert harness.request_items(3, pins=["no-such-product", "item-30"])[:2] == ["item-30", "item-4"]


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("Brand", ["Smith, Inc.", "Smith, Inc.", "Jones, Inc."], ["0", "2"]),
        ("colour", ["red|blue", "green, blue", "green"], ["0", "2"]),
        ("margin", ["0.30", 0.3, "0.4"], ["0", "2"]),
        ("categories", [["Tech > Phones"], ["tech>phones"], ["Tech > Laptops"]], ["0", "2"]),
    ],
)
def test_at_most_groups_normalized_values(name, values, expected):
    harness = StreamHarness()
    for number, value in enumerate(values):
        harness.catalogue.put_item({"item_id": str(number), name: value})
    assert harness.request_items("unknown", at_most={name.upper(): 1}) == expected


def test_boost_matches_ancestor_category(harness):
    plain = harness.request_items(3)
    harness.catalogue.put_item({"item_id": plain[7], "categories": ["Electronics > Phones"]})
    assert harness.request_items(3, boosts=[{"where": {"categories": "electronics"}, "by": 10}])[0] == plain[7]


def test_exclude_bought_removes_purchased_item(ascending_release):
    harness = StreamHarness(ascending_release, purchase_cooldown=0)
    purchase = make_interaction("item-4", event_type="purchase")
    assert "item-4" in harness.request_items(purchase, 3)
    assert "item-4" not in harness.request_items(purchase, 3, exclude_bought=True)


def test_request_rules_cannot_relax_feed_rules(harness):
    harness.router.set_rules(msgspec.convert({"where": {"price": {"max": 9}}, "at_most": {"brand": 2}}, Rules))
    item_ids = harness.request_items(3, where={"price": {"min": 1, "max": 99}}, at_most={"brand": 9}, pins=["item-30"])
    assert len(item_ids) == 6 and set(parse_item_numbers(item_ids)) <= set(range(1, 10))
    assert len(harness.send_views(("s", 3))[0].items) == 6


@pytest.mark.parametrize(
    "rules", [{"where": {"price": {"maxi": 1}}}, {"where": {"price": {"min": 2, "max": 1}}}, {"at_most": {"brand": 0}}]
)
def test_invalid_rule_is_rejected(rules):
    with pytest.raises(msgspec.ValidationError):
        msgspec.convert(rules, Rules)


def test_recommender_rejects_unknown_attribute(ascending_release):
    (recommender := Recommender(ascending_release, Settings())).describe([build_item_metadata(1)])
    with pytest.raises(UsageError, match="nearest is 'categories'"):
        recommender.recommend(["item-3"], rules={"where": {"category": "c0"}})


def test_backfill_fills_list_when_only_new_items_are_eligible(harness):
    for number in range(12):
        harness.catalogue.put_item({"item_id": f"new-{number}", "categories": ["launch"]})
    assert len(set(harness.request_items(3, where={"categories": "launch"}))) == 10


def test_single_session_cannot_set_trending_items():
    harness = StreamHarness(count=3)
    harness.send_views(*[("bot", 9)] * 500, *((f"s{n}", item) for n in range(2) for item in (1, 2, 3)))
    assert sorted(harness.send_views(("t", 0))[0].items) == ["item-1", "item-2", "item-3"]

"""The rules `any_of`, `max_age` and `same_as_current`."""

import time
from datetime import UTC, datetime
from email.utils import format_datetime

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.rules import Rules
from nextpick.errors import UsageError
from nextpick.serving import constrained_search
from tests.support.catalogue_serving import put_items, request_numbers
from tests.support.serving import StreamHarness, View, parse_item_numbers

DAY = 86400
SAME_CATEGORY = {"same_as_current": ["categories"]}


@pytest.fixture
def harness(ascending_release):
    return StreamHarness(ascending_release).describe_all_items()


def test_any_of_matches_union_of_alternatives(harness):
    nested = {"categories": "c5", "any_of": [{"price": 50}, {"price": {"min": 57}}]}
    where = {"brand": {"not": "b1"}, "any_of": [{"price": {"max": 2}}, nested]}
    assert sorted(request_numbers(harness, 30, rules={"where": where})) == [0, 2, 50, 57, 59]


@pytest.mark.parametrize("rules", [{"where": {"any_of": ({"prize": 1},)}}, {"same_as_current": ("prize",)}])
def test_unknown_attribute_is_reported(harness, rules):
    with pytest.raises(UsageError, match=r"'prize', which no item has\. The nearest is 'price'"):
        harness.router.get_pipeline().catalogue.validate_rules(Rules(**rules))


@pytest.mark.parametrize(
    "format_time",
    [
        datetime.isoformat,
        datetime.date,
        datetime.timestamp,
        format_datetime,
        lambda time: int(time.timestamp() * 1000),
        *(lambda time, text=text: time.strftime(text) for text in ("%Y%m%d", "%Y/%m/%d", "%Y-%m-%d %H:%M:%S +0100")),
    ],
)
def test_max_age_keeps_recent_items(harness, format_time):
    now = time.time()
    put_items(harness, [1, 5, 9], lambda n: {"published": format_time(datetime.fromtimestamp(now - n * DAY, UTC))})
    put_items(harness, [2], lambda number: {"published": "recently"})
    assert sorted(request_numbers(harness, 30, rules={"where": {"published": {"max_age": "7d"}}})) == [1, 5]


def test_item_expires_without_catalogue_change(harness, monkeypatch):
    now, rules = time.time(), {"where": {"published": {"max_age": "1h"}}}
    put_items(harness, [1], lambda number: {"published": now})
    assert request_numbers(harness, 30, rules=rules) == [1]
    monkeypatch.setattr(time, "time", lambda: now + 3601)
    assert request_numbers(harness, 30, rules=rules) == []


@pytest.mark.parametrize("uses_filter", [False, True])
def test_same_as_current_equals_filter_on_value_in_view(ascending_release, harness, monkeypatch, uses_filter):
    if uses_filter:
        monkeypatch.setattr(constrained_search, "MIN_FILTERED_POOL_SIZE", 0)
        monkeypatch.setattr(constrained_search, "MIN_FILTERED_SCORE_COUNT", 0)
    feeds = {"next": Feed(rules=Rules(same_as_current=("Categories",)))}
    stream = StreamHarness(ascending_release, feeds=feeds).describe_all_items()
    numbers = 3, 19, 5, 44
    for number, record in zip(numbers, stream.send_views(*((f"s{n}", n) for n in numbers)), strict=True):
        harness.router.set_rules(Rules(where={"categories": f"c{number // 10}"}))
        [expected] = harness.send_views((f"s{number}", number))
        assert record.items == expected.items and len(record.items) == 9


def test_same_as_current_requires_every_attribute_and_any_value(harness):
    put_items(harness, [3], lambda number: {"categories": ["c0", "c5"]})
    rules = {"same_as_current": ["categories", "brand"]}
    assert sorted(request_numbers(harness, 3, rules=rules)) == [0, 6, 9, 51, 54, 57]


def test_same_as_current_follows_catalogue_updates(harness):
    request_numbers(harness, 3, rules=SAME_CATEGORY)
    put_items(harness, [4], lambda number: {"available": False})
    assert sorted(request_numbers(harness, 3, rules=SAME_CATEGORY)) == [0, 1, 2, 5, 6, 7, 8, 9]
    put_items(harness, [3, 40, 100], lambda number: {"categories": ["moved"]})
    assert request_numbers(harness, 3, rules=SAME_CATEGORY) == [40, 100]


def test_same_as_current_applies_once_item_in_view_has_value(harness):
    rules = {"same_as_current": ["colour"]}
    assert len(request_numbers(put_items(harness, [40], lambda number: {"colour": "red"}), 3, rules=rules)) == 10
    assert request_numbers(put_items(harness, [3], lambda number: {"colour": "red"}), 3, rules=rules) == [40]


def test_same_as_current_reads_values_of_market(harness):
    put_items(harness, [3, 40], lambda number: {"markets": {"de": {"brand": "local"}}})
    assert request_numbers(harness, 3, market="de", rules={"same_as_current": ["brand"]}) == [40]


@pytest.mark.parametrize("viewed", [None, 999])
def test_same_as_current_without_value_in_view_filters_nothing(harness, viewed):
    assert request_numbers(harness, viewed, rules=SAME_CATEGORY) == request_numbers(harness, viewed)


def test_same_as_current_limits_pins(harness):
    numbers = request_numbers(harness, 3, rules=SAME_CATEGORY | {"pins": ["item-40", "item-9"]})
    assert numbers[0] == 9 and max(numbers) == 9


def test_disliked_item_is_in_view():
    harness = StreamHarness(feeds={"next": Feed(rules=Rules(same_as_current=("categories",)))}).describe_all_items()
    *_, record = harness.send_views(View("a", 3), View("a", 40, 1, event_type="dislike"))
    assert sorted(parse_item_numbers(record.items)) == list(range(41, 50))


def test_same_as_current_applies_to_weighted_feed(for_you_release):
    harness = StreamHarness(for_you_release, "for_you").describe_all_items()
    numbers = request_numbers(harness, 3, count=20, rules={"same_as_current": ["brand"]})
    assert sorted(numbers[:3]) == [0, 6, 9] and sorted(numbers) == [0, *range(6, 60, 3)]

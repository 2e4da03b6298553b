import random

import msgspec
import pytest

from nextpick.serving import paging
from nextpick.serving.paging import PageCache
from nextpick.serving.request_handling import answer_requests, resolve_request
from nextpick.serving.requests import RecommendationRequest
from tests.support.serving import StreamHarness
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata

RULES = {
    "none": None,
    "pins": {"pins": ["item-50", "item-41"]},
    "boosts": {"boosts": [{"where": {"brand": "b1"}, "by": 10}]},
    "caps": {"at_most": {"brand": 9}},
    "filter": {"where": {"price": {"max": 30}}},
}


class PagingHarness(StreamHarness):
    def __init__(self, release=None, **settings):
        super().__init__(release, **settings)
        self.cache = PageCache()

    def request_page(self, count=7, **fields):
        request = msgspec.convert({"session_id": "s"} | fields, RecommendationRequest)
        [response] = answer_requests(self.router.get_pipeline(), [resolve_request(request, 1800)], count, self.cache)
        return response

    def send_traffic(self, rng):
        self.send_views(*((f"other-{rng.random()}", rng.randrange(ITEM_COUNT)) for _ in range(40)))


@pytest.fixture
def harness(ascending_release):
    harness = PagingHarness(ascending_release, explore=0.3).describe_all_items()
    for number in range(10):
        harness.catalogue.put_item(build_item_metadata(number * 6, item_id=f"new-{number}"))
    harness.match_new_items()
    return harness


@pytest.mark.parametrize("items", [[], ["item-3"]], ids=["backfill", "model"])
@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_pages_hold_every_allowed_item_once_under_traffic(harness, rules, items):
    rng, item_ids, scores = random.Random(0), [], []
    expected = harness.request_page(500, session_id="another", items=items, rules=rules).items
    for offset in range(0, 84, 7):
        page = harness.request_page(items=items, rules=rules, offset=offset or None)
        item_ids, scores = item_ids + page.items, scores + page.scores
        harness.send_traffic(rng)
    assert len(set(item_ids)) == len(item_ids) == len(scores) == len(expected)
    assert scores == sorted(scores, reverse=True)
    assert item_ids == harness.request_page(500, items=items, rules=rules).items


@pytest.mark.parametrize("rules", RULES.values(), ids=RULES)
def test_exclude_items_continues_the_list(harness, rules):
    expected, item_ids = harness.request_page(21, items=["item-3"], rules=rules, offset=0).items, []
    for _ in range(3):
        item_ids += harness.request_page(items=["item-3"], rules=rules, exclude_items=item_ids).items
    assert item_ids == expected


@pytest.mark.parametrize("exclude", ["current", "seen", "none"])
def test_excluded_items_are_left_out_even_if_pinned(ascending_release, exclude):
    harness, excluded = PagingHarness(ascending_release, exclude=exclude), ["item-4", "item-50"]
    item_ids = harness.request_page(items=["item-3"], exclude_items=excluded, rules=RULES["pins"]).items
    assert (len(item_ids), item_ids[0], set(item_ids) & set(excluded)) == (7, "item-41", set())


def test_sold_out_items_neither_appear_nor_shift_the_next_page(harness):
    item_ids = harness.request_page(21, items=["item-3"], offset=0).items
    for item_id in item_ids[2], item_ids[8]:
        harness.catalogue.withdraw_item(item_id)
    assert harness.request_page(items=["item-3"], offset=7).items == [item_ids[7], *item_ids[9:15]]


def test_first_page_follows_the_catalogue(harness):
    harness.catalogue.withdraw_item("item-4")
    assert "item-4" not in harness.request_page(items=["item-3"], offset=0).items
    harness.catalogue.put_item(build_item_metadata(4))
    assert harness.request_page(items=["item-3"], offset=0).items[0] == "item-4"


def test_changed_session_starts_a_new_list(harness):
    harness.request_page(items=["item-3"], offset=0)
    assert harness.request_page(items=["item-3", "item-20"], offset=0).items[0] == "item-21"


def test_request_without_offset_follows_trending_items():
    harness = PagingHarness()
    harness.send_views(("a", 1))
    assert harness.request_page().items == ["item-1"]
    harness.send_views(("b", 2), ("c", 2))
    assert harness.request_page().items == ["item-2", "item-1"]


def test_offset_past_the_end_gives_an_empty_page(harness):
    page = harness.request_page(500, items=["item-3"], offset=1000)
    assert (page.items, page.scores) == ([], [])


def test_cache_evicts_the_least_recently_used_lists(harness, monkeypatch):
    monkeypatch.setattr(paging, "MAX_CACHED_ITEMS", 3 * paging.MIN_LIST_WEIGHT)
    for number in range(10):
        harness.request_page(session_id=f"s{number}")
    assert len(harness.cache) == 3


def test_idle_lists_expire(harness, monkeypatch):
    harness.request_page()
    monkeypatch.setattr(paging, "MAX_LIST_AGE_SECONDS", -1)
    harness.cache.delete_idle_lists()
    assert len(harness.cache) == 0


def test_old_list_is_replaced_even_if_only_later_pages_are_requested(monkeypatch):
    harness = PagingHarness()
    harness.send_views(("a", 1), ("b", 1), ("c", 2))
    assert harness.request_page(1, offset=1).items == ["item-2"]
    harness.send_views(("d", 2), ("e", 2), ("f", 2))
    monkeypatch.setattr(paging, "MAX_LIST_AGE_SECONDS", 0)
    assert harness.request_page(1, offset=1).items == ["item-1"]

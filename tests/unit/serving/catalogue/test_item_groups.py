"""Groups that arrive on the items topic after training. Item n is in group n // 3 unless a test says otherwise."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.catalogue_serving import put_items, request_numbers
from tests.support.serving import StreamHarness, View, parse_item_numbers
from tests.support.synthetic_events import ITEM_COUNT


def put_variants(harness, numbers=range(ITEM_COUNT), size=3, **fields):
    return put_items(harness, numbers, lambda number: {"group_id": number // size} | fields)


def list_groups(numbers, size=3):
    return [number // size for number in numbers]


@pytest.fixture
def harness(ascending_release):
    return put_variants(StreamHarness(ascending_release))


def test_list_has_best_variant_of_each_other_group(ascending_release, harness):
    best_variants = {}
    for number in request_numbers(StreamHarness(ascending_release), 4, count=ITEM_COUNT):
        best_variants.setdefault(number // 3, number)
    best_variants.pop(1)
    assert request_numbers(harness, 4, count=19) == list(best_variants.values())


def test_large_groups_still_give_full_lists(ascending_release):
    harness = put_variants(StreamHarness(ascending_release), range(50), size=25)
    assert len(request_numbers(harness, 3, count=11)) == 11


@pytest.mark.parametrize("exclude", ["current", "seen", "none"])
def test_siblings_of_item_in_view_and_of_basket_are_excluded(ascending_release, exclude):
    harness = put_variants(StreamHarness(ascending_release, exclude=exclude))
    groups = list_groups(request_numbers(harness, 3, count=20, items=["item-30"]))
    assert sorted(groups) == sorted({*range(20)} - {1, 10})


def test_item_without_siblings_is_listed_under_exclude_none(ascending_release):
    harness = put_variants(StreamHarness(ascending_release, exclude="none"), size=1)
    assert 3 in request_numbers(harness, 3, count=ITEM_COUNT)


def test_fallback_has_one_variant_of_each_group():
    assert sorted(list_groups(request_numbers(put_variants(StreamHarness()), 3, count=20))) == [0, *range(2, 20)]


def test_sibling_stands_in_where_best_variant_is_sold_out(harness):
    put_variants(harness, [6, 7], markets={"de": {"available": False}})
    assert [request_numbers(harness, 5, market=market)[0] for market in (None, "de")] == [6, 8]


def test_new_variant_stands_in_for_withdrawn_siblings(harness):
    for number in 6, 7, 8:
        harness.catalogue.withdraw_item(f"item-{number}")
    put_items(harness, [100], lambda number: {"group_id": 2})
    assert request_numbers(harness, 5)[0] == 100


def test_new_variant_gets_list_of_its_group(harness):
    put_items(harness, [100], lambda number: {"group_id": 2, "title": "Unlike others", "categories": ["new"]})
    assert request_numbers(harness, 100) in [request_numbers(harness, number) for number in (6, 7, 8)]


def test_new_group_is_explored_as_one_item(ascending_release):
    harness = put_variants(StreamHarness(ascending_release, explore=0.5))
    put_items(harness, range(100, 104), lambda number: {"group_id": "new", "title": "Thing shelf0"}).match_new_items()
    assert sum(number >= 100 for number in request_numbers(harness, 3)) == 1
    assert max(request_numbers(harness, 101)) < 100


@pytest.mark.parametrize("event_type", ["purchase", "dislike"])
def test_feedback_on_variant_withholds_its_siblings(harness, event_type):
    *_, record = harness.send_views(View("a", 8, event_type=event_type), View("a", 5, seconds=1))
    assert sorted(list_groups(parse_item_numbers(record.items))) == [0, *range(3, 20)]


def test_dislike_of_variant_cancels_views_of_its_siblings(harness):
    harness.send_views(View("a", 30), View("a", 6, seconds=1), View("b", 30))
    first, second = harness.send_views(*(View(session_id, 7, 2, event_type="dislike") for session_id in "ab"))
    assert first.items == second.items


def test_cart_event_on_sibling_cancels_removal(harness):
    views = View("a", 7, event_type="remove_from_cart"), View("a", 8, 1, event_type="add_to_cart"), View("a", 5, 2)
    assert harness.send_views(*views)[-1].items[0] == "item-6"


def test_pin_displaces_its_siblings(harness):
    numbers = request_numbers(harness, 5, rules={"pins": ["item-8", "item-7", "item-4"]})
    assert numbers[0] == 8 and len(set(list_groups(numbers)) - {1}) == 10


def test_rank_moves_further_variants_to_end(harness):
    numbers = request_numbers(harness, 5, candidates=[f"item-{number}" for number in (4, 7, 6, 40)])
    assert numbers[:2] == [6, 40] and sorted(numbers[2:]) == [4, 7]


def test_event_on_sibling_of_listed_item_is_a_hit(harness):
    harness.send_views(("a", 5))
    harness.send_views(("a", 8, 1))
    [metrics] = harness.router.drain_metrics()
    assert (metrics.case_count, metrics.hit_count) == (1, 1)


def test_events_on_siblings_trend_together(harness):
    harness.send_views(*((f"s{n}", item) for n, item in enumerate([30, 31, 32, 9, 9])))
    assert list_groups(request_numbers(harness, count=2)) == [10, 3]


def test_online_ranker_lists_one_available_variant_of_each_group(ascending_release):
    harness = put_items(StreamHarness(ascending_release), range(ITEM_COUNT), lambda number: {"group_id": number % 30})
    put_items(harness.activate_ranker(), [20], lambda number: {"group_id": 20, "available": False})
    numbers = request_numbers(harness, 3, count=20)
    assert numbers[0] == 50 and len({number % 30 for number in numbers} - {3}) == 20


ITEMS = st.dictionaries(st.integers(0, 69), st.tuples(st.integers(0, 5), st.booleans(), st.booleans()), max_size=70)
RULES = st.sampled_from([{}, {"same_as_current": ["brand"]}, {"boosts": [{"where": {"brand": "b1"}, "by": 3}]}])


def test_lists_are_full_and_valid_for_any_catalogue(ascending_release):
    harness = StreamHarness(ascending_release)

    @given(ITEMS, st.integers(0, 69), RULES, st.sampled_from([3, 20, 70]))
    def check_list(items, viewed, rules, count):
        items = {number: (f"single-{number}", True, True) for number in range(70)} | items
        for number, (group_id, available, available_in_de) in items.items():
            fields = {"group_id": group_id, "available": available, "markets": {"de": {"available": available_in_de}}}
            put_items(harness, [number], lambda number, fields=fields: fields)
        harness.match_new_items()
        eligible = {number for number, (group_id, _, available) in items.items() if available}
        eligible = {number for number in eligible if items[number][0] != items[viewed][0]}
        if "same_as_current" in rules:
            eligible = {number for number in eligible if number % 3 == viewed % 3}
        numbers = request_numbers(harness, viewed, count, market="de", rules=rules)
        expected_count = min(count, len({items[number][0] for number in eligible}))
        assert set(numbers) <= eligible
        assert len(numbers) == len({items[number][0] for number in numbers}) == expected_count

    check_list()

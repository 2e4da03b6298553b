from copy import deepcopy
from functools import partial

import msgspec
import pytest

from nextpick.config.settings import Duration
from nextpick.records.item_groups import GroupMember
from nextpick.releases.artifacts import MERGED_ITEMS
from nextpick.reporting.report import PlacementReport
from tests.support.shop_history import build_shop_report, make_event, make_impression
from tests.support.synthetic_events import START_TIME

WEEK_SECONDS = 7 * 86400
CLICK = make_event("view", 1, recommendation_id="r")
PURCHASE = make_event("purchase", 5, order_id="o", quantity=4, value=40)


@pytest.fixture
def report_on(tmp_path):
    return partial(build_shop_report, tmp_path)


@pytest.fixture
def report_home(report_on):
    """Returns the totals of one impression `r`, after the given events."""
    return lambda *events, **settings: report_on([make_impression("r")], events, **settings).placements["home"]


def test_empty_store_gives_empty_report(report_on):
    report = report_on([])
    assert (report.placements, report.experiments) == ({}, {})


def test_placement_totals(report_on):
    events = [CLICK, make_event("view", 2, "b", recommendation_id="r"), make_event("add_to_cart", 3), PURCHASE]
    assert report_on([make_impression("r"), make_impression("unclicked")], events).placements == {
        "home": PlacementReport(
            impression_count=2,
            click_count=1,
            click_through_rate=0.5,
            cart_count=1,
            order_count=1,
            conversion_rate=0.5,
            revenue=40,
        )
    }


@pytest.mark.parametrize("event_type", ["impression", "dislike"])
def test_passive_or_negative_event_is_not_click(report_home, event_type):
    assert report_home(CLICK | {"event_type": event_type}).click_count == 0


def test_click_with_slow_clock_counts(report_home):
    assert report_home(make_event("view", -60, recommendation_id="r")).click_count == 1


@pytest.mark.parametrize(("delay", "revenue"), [(-1, 0), (0, 9), (WEEK_SECONDS, 9), (WEEK_SECONDS + 1, 0)])
def test_purchase_is_credited_within_window(report_home, delay, revenue):
    assert report_home(CLICK, make_event("purchase", 1 + delay, value=9)).revenue == revenue


def test_window_is_configurable(report_home):
    assert report_home(CLICK, PURCHASE, attribution_window=Duration(3)).revenue == 0


@pytest.mark.parametrize(
    "difference", [{"item_id": "b"}, {"session_id": "other"}, {"session_id": None, "user_id": "s"}]
)
def test_other_item_or_visitor_is_not_credited(report_home, difference):
    assert report_home(CLICK, PURCHASE | difference).revenue == 0


@pytest.mark.parametrize(
    ("group_ids", "revenue"),
    [({"a": "g", "b": "g"}, 40), ({"a": "g", "b": "h"}, 0), ({"a": None, "b": None}, 0), ({"b": "a"}, 0)],
)
def test_sibling_variant_is_credited(report_home, group_ids, revenue):
    assert report_home(CLICK, PURCHASE | {"item_id": "b"}, group_ids=group_ids).revenue == revenue


@pytest.mark.parametrize(("group_ids", "revenue"), [({}, 40), ({"b": None}, 0)])
def test_live_release_gives_groups_that_topic_lacks(
    report_home, tmp_path, ascending_release, save_releases, group_ids, revenue
):
    release = deepcopy(ascending_release)
    release.files[MERGED_ITEMS] = msgspec.json.encode(dict.fromkeys("ab", GroupMember("g", 1)))
    save_releases(str(tmp_path), release)
    assert report_home(CLICK, PURCHASE | {"item_id": "b"}, group_ids=group_ids).revenue == revenue


def test_truncated_timestamps_keep_order_of_click_purchase_and_refund(report_home):
    click, arrival = make_event("view", 5.25, recommendation_id="r"), {"arrived": START_TIME + 9}
    assert report_home(click, PURCHASE | arrival, make_event("refund", 5, value=15) | arrival).revenue == 25


def test_credit_crosses_login_and_sessions(report_home):
    login = make_event("view", 2, "b", user_id="u")
    assert report_home(CLICK, login, PURCHASE | {"session_id": "phone", "user_id": "u"}).revenue == 40


def test_second_account_on_shared_device_is_not_credited(report_home):
    assert report_home(make_event("view", 0, user_id="first"), CLICK, PURCHASE | {"user_id": "second"}).revenue == 0


def test_last_click_gets_all_credit(report_on):
    impressions = [make_impression("r"), make_impression("later", placement="cart")]
    report = report_on(impressions, [CLICK, make_event("view", 2, recommendation_id="later"), PURCHASE])
    assert {name: each.revenue for name, each in report.placements.items()} == {"home": 0, "cart": 40}


def test_shared_id_credits_placement_that_showed_item(report_on):
    impressions = [make_impression("r", items=["b"]), make_impression("r", 1, "similar", items=["a"])]
    placements = report_on(impressions, [CLICK, PURCHASE]).placements
    assert {name: (each.click_count, each.revenue) for name, each in placements.items()} == {
        "home": (0, 0),
        "similar": (1, 40),
    }


@pytest.mark.parametrize(("ids", "resend_time"), [({}, 5), ({"event_id": "e"}, 9), ({"order_id": "o"}, 9)])
def test_resent_purchase_counts_once(report_home, ids, resend_time):
    assert report_home(CLICK, *(make_event("purchase", time, value=7, **ids) for time in (5, resend_time))).revenue == 7


@pytest.mark.parametrize(
    ("refunds", "revenue"),
    [
        ([make_event("refund", 9, value=15)], 25),
        ([make_event("refund", 9, value=-15)], 25),
        ([make_event("Order Refunded", 9 * WEEK_SECONDS, session_id="office", order_id="o", value=15)], 25),
        ([make_event("purchase", 9, order_id="credit note", quantity=-1, value=10)], 30),
        ([make_event("refund", 9, "shipping", order_id="o", value=5)], 35),
        ([make_event("refund", 9)], 0),
        ([make_event("return", 9, quantity=1)], 30),
        ([make_event("refund", 9), make_event("refund", 10)], 0),
        ([make_event("return", 9, value=10), make_event("refund", 10, value=10)], 30),
        ([make_event("refund", 9, "b", value=15)], 40),
        ([make_event("refund", 9, order_id="before the history", value=15)], 40),
        ([make_event("refund", time, order_id="o", value=10) for time in (9, 9, 5000)], 20),
        ([make_event("refund", time, order_id="o", value=10, event_id="e") for time in (9, 5000)], 30),
        ([make_event("refund", time, order_id="o", value=10, arrived=START_TIME + time) for time in (9, 5000)], 30),
    ],
)
def test_refund_subtracts(report_home, refunds, revenue):
    assert report_home(CLICK, PURCHASE, *refunds).revenue == revenue


@pytest.mark.parametrize(("view_times", "order_count"), [([], 2), ([1500], 1)])
def test_purchases_of_one_session_are_one_order(report_home, view_times, order_count):
    views = [make_event("view", time, "b") for time in view_times]
    purchases = [make_event("purchase", time) for time in (5, 6, 3000)]
    assert report_home(CLICK, *views, *purchases).order_count == order_count


def test_since_selects_impressions(report_on):
    report = report_on([make_impression("r"), make_impression("new", 3)], [CLICK, PURCHASE], since=2)
    assert (report.placements["home"].impression_count, report.placements["home"].revenue) == (1, 0)

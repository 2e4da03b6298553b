"""The feed `bought_together`, in the stream and in requests."""

import pytest

from nextpick.config.feeds import Feed
from nextpick.config.rules import Rules
from nextpick.serving.request_handling import SessionSnapshot, answer_requests, resolve_request
from nextpick.serving.requests import RecommendationRequest
from tests.support.serving import StreamHarness, View
from tests.support.synthetic_orders import FEED, train_cart_release


def create_harness(feed=None, **settings):
    return StreamHarness(train_cart_release(), FEED, feeds={FEED: feed or Feed()}, **settings)


def get_names(item_ids):
    return [item_id.removeprefix("item-") for item_id in item_ids]


def send_events(harness, *events):
    """Send each of `events`, an event type and an item name, and return the names in the last list."""
    views = (View("s", name, seconds, event_type=event_type) for seconds, (event_type, name) in enumerate(events))
    return get_names(harness.send_views(*views)[-1].items)


def answer_request(harness, *names, **parameters):
    session = harness.sessions["s"]
    snapshot = SessionSnapshot(session.get_interactions(), session.length, archive=session.archive)
    request = RecommendationRequest("s", items=tuple(f"item-{name}" for name in names), feed=FEED, **parameters)
    return answer_requests(harness.router.get_pipeline(), [resolve_request(request, 1800, snapshot)], 20)[0]


def request_names(harness, *names, **parameters):
    return get_names(answer_request(harness, *names, **parameters).items)


def test_cart_of_phones_gets_their_accessories():
    assert {*request_names(create_harness(), "phone0", "phone1")[:4]} == {"case0", "case1", "charger0", "charger1"}


def test_accessories_of_the_category_fill_a_long_list():
    assert all(name.startswith(("case", "charger")) for name in request_names(create_harness(), "phone0"))


def test_order_of_the_cart_has_no_effect():
    names, harness = ["phone0", "phone5", "case2"], create_harness()
    assert request_names(harness, *names) == request_names(harness, *reversed(names))


def test_cart_longer_than_a_session_is_read_whole():
    unknown_names = [f"unknown{number}" for number in range(100)]
    assert {*request_names(create_harness(), "phone0", *unknown_names)[:2]} == {"case0", "charger0"}


def test_item_id_joins_the_items_of_a_request():
    names = request_names(create_harness(), "phone0", item_id="item-phone1")
    assert {*names[:4]} == {"case0", "case1", "charger0", "charger1"}


@pytest.mark.parametrize("exclude", ["current", "seen", "none"])
def test_cart_items_are_never_returned(exclude):
    harness = create_harness(Feed(exclude=exclude))
    assert not {"phone0", "case0"} & {*send_events(harness, ("cart", "phone0"), ("cart", "case0"), ("view", "phone3"))}
    assert not {"phone1", "case1"} & {*request_names(harness, "phone1", "case1")}


@pytest.mark.parametrize("event_type", ["cart", "add_to_cart", "purchase"])
@pytest.mark.parametrize("view_count", [1, 100])
def test_session_cart_outlasts_later_views(event_type, view_count):
    harness = create_harness()
    names = send_events(harness, (event_type, "phone0"), *[("view", "phone1")] * view_count)
    assert {*names[:2]} == {"case0", "charger0"}
    assert request_names(harness) == names


@pytest.mark.parametrize(("levels", "event_type"), [("view,bagged,paid", "bagged"), ("view,purchase", "cart")])
def test_cart_events_follow_custom_levels(levels, event_type):
    names = send_events(create_harness(levels=levels), (event_type, "phone0"), ("view", "phone1"))
    assert {*names[:2]} == {"case0", "charger0"}


def test_like_does_not_add_to_the_cart():
    assert {*send_events(create_harness(), ("like", "phone0"), ("view", "phone1"))[:2]} == {"case1", "charger1"}


def test_removed_item_neither_contributes_nor_demotes_shared_accessories():
    events = ("cart", "phone0"), ("cart", "phone4"), ("remove_from_cart", "phone0")
    expected = [name for name in request_names(create_harness(), "phone4") if name != "phone0"]
    assert send_events(create_harness(), *events)[: len(expected)] == expected


def test_removed_item_is_withheld():
    assert "case0" not in send_events(create_harness(), ("cart", "phone0"), ("remove_from_cart", "case0"))


def test_empty_cart_falls_back_to_the_item_in_view():
    events = ("view", "phone2"), ("cart", "phone0"), ("remove_from_cart", "phone0"), ("view", "phone1")
    assert {*send_events(create_harness(), *events)[:2]} == {"case1", "charger1"}


def test_request_items_replace_the_session_cart():
    send_events(harness := create_harness(), ("cart", "phone0"), ("remove_from_cart", "phone1"))
    assert {*request_names(harness, "phone1")[:2]} == {"case1", "charger1"}


def test_exclude_seen_covers_views_outside_the_cart():
    events = ("view", "case0"), ("cart", "phone0")
    assert "case0" not in send_events(create_harness(Feed(exclude="seen")), *events)


def test_empty_request_gets_popular_items():
    assert answer_request(create_harness()).model == "popular"


def test_rules_apply():
    harness = create_harness(Feed(rules=Rules(pins=("item-case9",))))
    assert request_names(harness, "phone0")[0] == "case9"


def test_explanation_names_the_cart_item():
    response = answer_request(create_harness(), "phone0", "phone1", explain=True)
    assert [each.item_id for each in response.why[response.items.index("item-case0")]] == ["item-phone0"]


def test_added_accessory_is_an_online_hit():
    send_events(harness := create_harness(), ("cart", "phone0"), ("cart", "case0"))
    [metrics] = harness.router.drain_metrics()
    assert (metrics.case_count, metrics.hit_count) == (1, 1)


def test_feed_has_no_online_ranker():
    assert create_harness().router.get_pipeline().ranker is None

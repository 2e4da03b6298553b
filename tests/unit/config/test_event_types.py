import pickle

import pytest

from nextpick.config.event_types import EventTypes
from nextpick.config.settings import load_settings
from nextpick.errors import UsageError


@pytest.mark.parametrize(
    ("event_types", "expected"),
    [
        (["view", "Product Viewed", "custom"], ("positive", 1, False)),
        (["cart", "add_to_cart", "addtocart", "AddToCart", "Product Added"], ("positive", 2, False)),
        (["PURCHASE", "transaction", "buy", "Order Completed"], ("positive", 3, True)),
        (["removefromcart", "Product Removed", "not-interested", "thumbs_down", "Refund"], ("negative", 0, False)),
        (["Impression", "view_item_list"], ("passive", 0, False)),
    ],
)
def test_defaults_know_usual_spellings(event_types, expected):
    assert {EventTypes().get_meaning(name)[:3] for name in event_types} == {expected}


@pytest.mark.parametrize(
    ("lists", "event_type", "expected"),
    [
        ({"levels": "view,return"}, "returned", "positive"),
        ({"levels": "view,remove,buy"}, "remove", "positive"),
        ({"levels": "view,remove,buy"}, "remove_from_cart", "negative"),
        ({"negative_types": "skip"}, "Skip", "negative"),
        ({"negative_types": ""}, "dislike", "positive"),
        ({"passive_types": "page_view"}, "page_view", "passive"),
        ({"passive_types": "page_view"}, "view_item", "positive"),
        ({"passive_types": "remove_from_cart"}, "RemoveFromCart", "passive"),
    ],
)
def test_explicit_list_overrides_defaults(lists, event_type, expected):
    assert EventTypes(**lists).classify_event(event_type) == expected


@pytest.mark.parametrize(
    ("levels", "event_type", "expected"),
    [("view,paid", "paid", True), ("view,like", "like", False), ("view,buy,review", "review", False)],
)
def test_last_level_is_purchase_only_if_custom(levels, event_type, expected):
    assert EventTypes(levels).get_meaning(event_type).is_purchase == expected


@pytest.mark.parametrize(
    ("options", "negative_rating", "positive_rating"),
    [({}, -1, 0), ({"negative_below": 3}, 2.5, 3), ({"negative_below": 3, "positive_from": 4}, 3, 4)],
)
def test_rating_below_threshold_is_negative(options, negative_rating, positive_rating):
    event_types = pickle.loads(pickle.dumps(EventTypes(**options)))
    polarities = [event_types.classify_event("rate", rating) for rating in (negative_rating, positive_rating)]
    assert polarities == ["negative", "positive"]


def test_type_in_two_explicit_lists_is_refused():
    with pytest.raises(UsageError, match="'skip' is in two of"):
        load_settings({"levels": "play,skip", "negative_types": "skip"})


def test_purchase_cooldown_may_be_zero():
    assert load_settings({"purchase_cooldown": "0s"}).purchase_cooldown == 0

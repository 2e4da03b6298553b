"""What an event means: positive, negative or passive, its level, and whether it is a purchase."""

import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from math import inf
from typing import Literal, NamedTuple

DEFAULT_LEVELS = "view,cart,purchase"
DEFAULT_NEGATIVE_TYPES = "dislike,not_interested,refund,return,remove_from_cart"
DEFAULT_PASSIVE_TYPES = "impression"
NEGATIVE_EVENT_VALUE = -inf  # in a user history, the value of an item whose negative event has no rating
MAX_CACHED_TYPES = 1024  # producers choose the event types, so their number is unbounded

Polarity = Literal["positive", "negative", "passive"]

# The spellings of GA4, Segment, Snowplow, Shopify, Meta, Adobe and public data sets, by canonical name.
_SPELLINGS = {
    "view": """viewed views pv page_view page_viewed view_item item_view item_viewed view_product product_view
        product_viewed viewed_product view_content detail detail_view detail_page_view prod_view""",
    "cart": """carts carted add_to_cart added_to_cart add_cart cart_add add_item_to_cart add_to_basket added_to_basket
        basket basket_add add_to_bag added_to_bag product_added product_added_to_cart item_added_to_cart sc_add atc""",
    "purchase": """purchased purchases buy bought transaction transaction_item order orders ordered order_completed
        completed_order order_complete order_placed placed_order place_order ordered_product product_purchased
        item_purchased purchase_complete purchase_completed checkout_completed checkout_complete ecommerce_purchase
        complete_payment sale""",
    "like": """liked thumbs_up thumb_up upvote fav favorite favourite wishlist add_to_wishlist
        product_added_to_wishlist""",
    "dislike": "disliked thumbs_down thumb_down downvote downvoted",
    "not_interested": "uninterested no_interest",
    "refund": "refunded refunds order_refunded refunded_order product_refunded item_refunded",
    "return": "returned returns order_returned product_returned item_returned return_item",
    "remove_from_cart": """removed_from_cart remove remove_cart cart_remove remove_item_from_cart remove_from_basket
        removed_from_basket basket_remove remove_from_bag product_removed product_removed_from_cart
        item_removed_from_cart sc_remove""",
    "impression": """impressions product_impression item_impression view_item_list product_list_viewed list_view
        view_promotion promotion_viewed""",
}


def _normalize_spelling(event_type: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", event_type).casefold())) or event_type


_CANONICAL_NAMES = {
    _normalize_spelling(spelling): name for name, others in _SPELLINGS.items() for spelling in (name, *others.split())
}


def canonicalize_event_type(event_type: str) -> str:
    """Return the canonical name of a known spelling, and else `event_type` in lower case without punctuation."""
    normalized = _normalize_spelling(event_type)
    return _CANONICAL_NAMES.get(normalized, normalized)


def split_type_names(setting: str) -> list[str]:
    return [name for part in setting.split(",") if (name := part.strip())]


class EventMeaning(NamedTuple):
    """What an event type means, before the event's rating is considered."""

    polarity: Polarity
    level: int  # from 1 for a positive type, which is 1 unless `levels` lists it; 0 for the others
    is_purchase: bool
    is_feedback: bool  # it states an opinion: a negative type, a like, a cart event or a level above 1
    adds_to_cart: bool = False  # it is a cart event or a purchase


class EventTypes:
    """Classifies events. Each list is comma-separated, and its names match whatever their case and punctuation.

    A name also covers its other known spellings, unless one of the lists has that spelling itself. A list that differs
    from its default overrides one that does not.
    """

    def __init__(
        self,
        levels: str = DEFAULT_LEVELS,
        negative_types: str = DEFAULT_NEGATIVE_TYPES,
        passive_types: str = DEFAULT_PASSIVE_TYPES,
        positive_from: float = 0,
        negative_below: float | None = None,
    ) -> None:
        """`negative_below` is the rating threshold fitted to a log. A `positive_from` other than 0 overrides it."""
        self._arguments = levels, negative_types, passive_types, positive_from
        self.min_positive_rating = positive_from or max(0.0, negative_below or 0.0)
        level_names = split_type_names(levels)
        self.max_level = len(level_names)
        self._purchase_types = _find_purchase_types(level_names)
        self._cart_types = self._purchase_types | _find_cart_types(level_names)
        self._listed_types: dict[str, tuple[Polarity, int]] = {}
        self._synonyms: dict[str, tuple[Polarity, int]] = {}
        lists: list[tuple[bool, Polarity, str]] = [
            (levels != DEFAULT_LEVELS, "positive", levels),
            (passive_types != DEFAULT_PASSIVE_TYPES, "passive", passive_types),
            (negative_types != DEFAULT_NEGATIVE_TYPES, "negative", negative_types),
        ]
        for is_explicit, polarity, names in sorted(lists):
            for level, name in enumerate(split_type_names(names), 1):
                self._add_type(name, polarity, level if polarity == "positive" else 0, is_explicit)
        self.get_meaning = lru_cache(MAX_CACHED_TYPES)(self._compute_meaning)

    def __reduce__(self) -> tuple[type[EventTypes], tuple[object, ...]]:
        return EventTypes, (*self._arguments, self.min_positive_rating)

    def classify_event(self, event_type: str, rating: float | None = None) -> Polarity:
        """Return the polarity of `event_type`, except that a `rating` below `min_positive_rating` makes it negative."""
        polarity = self.get_meaning(event_type).polarity
        is_low_rating = rating is not None and rating < self.min_positive_rating
        return "negative" if is_low_rating and polarity == "positive" else polarity

    def _add_type(self, name: str, polarity: Polarity, level: int, is_explicit: bool) -> None:
        spelling, canonical_name = _normalize_spelling(name), canonicalize_event_type(name)
        if is_explicit and self._listed_types.setdefault(spelling, (polarity, level))[0] != polarity:
            raise ValueError(f"The event type {name!r} is in two of levels, negative_types and passive_types")
        # A user's `product_removed` does not redefine the `remove_from_cart` that another list has.
        if spelling == _normalize_spelling(canonical_name) or canonical_name not in self._synonyms:
            self._synonyms[canonical_name] = polarity, level

    def _compute_meaning(self, event_type: str) -> EventMeaning:
        name = canonicalize_event_type(event_type)
        listed = self._listed_types.get(_normalize_spelling(event_type))
        polarity, level = listed or self._synonyms.get(name) or ("positive", 1)
        if polarity != "positive":
            return EventMeaning(polarity, 0, is_purchase=False, is_feedback=polarity == "negative")
        adds_to_cart = name in self._cart_types
        is_feedback = adds_to_cart or level > 1 or name == "like"
        return EventMeaning(polarity, level, name in self._purchase_types, is_feedback, adds_to_cart)


def _find_cart_types(level_names: Sequence[str]) -> set[str]:
    """Return `cart`, and the last level but one too if it is a custom name and no level is a spelling of `cart`."""
    names = list(map(canonicalize_event_type, level_names))
    is_custom = len(names) > 2 and "cart" not in names and names[-2] not in _SPELLINGS
    return {"cart", names[-2]} if is_custom else {"cart"}


def _find_purchase_types(level_names: Sequence[str]) -> set[str]:
    """Return `purchase`, and the last level too if it is a custom name and no level is a spelling of `purchase`."""
    names = list(map(canonicalize_event_type, level_names))
    is_custom = len(names) > 1 and "purchase" not in names and names[-1] not in _SPELLINGS
    return {"purchase", names[-1]} if is_custom else {"purchase"}

"""Simulated shoppers, who respond to the lists that they are shown by their own preferences, and place orders."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from nextpick.demo.simulator import ACCESSORY_TYPES, COLOURS, EXIT_PROBABILITY, ITEMS, Item, ShopSimulator

PREFERRED_VARIANT_COUNT = 4  # samples for each shopper
CART_PROBABILITY = 0.2  # for each viewed item
SEARCH_PROBABILITY = 0.4  # that a shopper searches for an item that the list lacks, and does not give up
ACCESSORY_PROBABILITY = 0.5  # that a shopper needs the accessory of the last item in the cart
CHECKOUT_PROBABILITY = 0.7


class Carousel(NamedTuple):
    """All that a shopper sees of a response. It names neither the feed nor the experiment's variant."""

    recommendation_id: str
    item_ids: Sequence[str]


class Storefront(Protocol):
    async def load_product_page(self, session_id: str, item_id: str) -> Carousel: ...

    async def load_cart_page(self, session_id: str, item_ids: list[str]) -> Carousel: ...

    def send_event(self, event: dict[str, Any]) -> None: ...


class Shopper:
    """One session. Its preferences have the same distribution as those of the simulator's other visitors."""

    def __init__(self, session_id: str, simulator: ShopSimulator, storefront: Storefront, rng: random.Random) -> None:
        self._session_id, self._simulator, self._storefront, self._random = session_id, simulator, storefront, rng
        self._preferred_variants = simulator.sample_variants(rng, PREFERRED_VARIANT_COUNT)
        self._cart: list[Item] = []

    async def visit_shop(self) -> None:
        await self._browse_products()
        if not self._cart:
            return
        carousel = await self._storefront.load_cart_page(self._session_id, [item.id for item in self._cart])
        if self._random.random() < ACCESSORY_PROBABILITY:
            accessories = [each for each in _list_accessories(self._cart[-1]) if each not in self._cart]
            if accessory := self._select_item(carousel, accessories, "cart"):
                self._cart.append(accessory)
        if self._random.random() < CHECKOUT_PROBABILITY:
            for event in _iter_order_lines(self._session_id, self._cart):
                self._storefront.send_event(event)

    async def _browse_products(self) -> None:
        item = self._random.choice(self._sample_acceptable_items(last_item=None))
        self._send_event(item, "view")
        while True:
            carousel = await self._storefront.load_product_page(self._session_id, item.id)
            if self._random.random() < CART_PROBABILITY and item not in self._cart:
                self._cart.append(item)
                self._send_event(item, "cart")
            if self._random.random() < EXIT_PROBABILITY:
                return
            if not (next_item := self._select_item(carousel, self._sample_acceptable_items(item), "view")):
                return
            item = next_item

    def _sample_acceptable_items(self, last_item: Item | None) -> list[Item]:
        product_type = self._simulator.sample_product_type(self._random, last_item and last_item.product_type)
        items = (Item(product_type, *variant) for variant in self._preferred_variants)
        return [item for item in items if item != last_item]

    def _select_item(self, carousel: Carousel, acceptable_items: list[Item], event_type: str) -> Item | None:
        """Click the first of `acceptable_items` in `carousel`. If it has none, search for one or return None."""
        items_by_id = {item.id: item for item in acceptable_items}
        for item_id in carousel.item_ids:
            if item := items_by_id.get(item_id):
                self._send_event(item, event_type, recommendation_id=carousel.recommendation_id)
                return item
        if acceptable_items and self._random.random() < SEARCH_PROBABILITY:
            self._send_event(item := self._random.choice(acceptable_items), event_type)
            return item
        return None

    def _send_event(self, item: Item, event_type: str, **fields: str) -> None:
        event = {"session_id": self._session_id, "item_id": item.id, "event_type": event_type}
        self._storefront.send_event(event | fields)


def generate_past_orders(order_count: int, rng: random.Random) -> Iterator[dict[str, Any]]:
    """Yield the lines of orders that each have an item and an accessory, to train `bought_together` on."""
    for number, item in enumerate(rng.choices(list(ITEMS.values()), k=order_count)):
        yield from _iter_order_lines(f"past-{number}", [item, rng.choice(_list_accessories(item))])


def _list_accessories(item: Item) -> list[Item]:
    """Return the items of the accessory type in the brand of `item`. A shift of preferences does not change them."""
    return [item._replace(product_type=ACCESSORY_TYPES[item.product_type], colour=colour) for colour in COLOURS]


def _iter_order_lines(session_id: str, items: list[Item]) -> Iterator[dict[str, Any]]:
    order = {"session_id": session_id, "event_type": "purchase", "order_id": f"order-{session_id}"}
    return (order | {"item_id": item.id, "value": item.price} for item in items)

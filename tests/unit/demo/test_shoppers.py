import asyncio
import random

import pytest

from nextpick.demo.shoppers import Carousel, Shopper
from nextpick.demo.simulator import ITEMS, ShopSimulator

SHOPPER_COUNT = 500


class FixedStorefront:
    """Shows `item_ids` on every page, and records the events."""

    def __init__(self, item_ids):
        self.item_ids, self.events = item_ids, []

    async def load_product_page(self, session_id, item_id):
        return Carousel("product-list", self.item_ids)

    async def load_cart_page(self, session_id, item_ids):
        return Carousel("cart-list", self.item_ids)

    def send_event(self, event):
        self.events.append(event)


def simulate_events(item_ids):
    storefront, simulator = FixedStorefront(item_ids), ShopSimulator(0)

    async def run_sessions():
        for number in range(SHOPPER_COUNT):
            await Shopper(f"s{number}", simulator, storefront, random.Random(number)).visit_shop()

    asyncio.run(run_sessions())
    return storefront.events


def list_purchases(events):
    return [event for event in events if event["event_type"] == "purchase"]


@pytest.fixture(scope="module")
def events():
    """The events of shoppers whose lists always have what they look for."""
    return simulate_events(list(ITEMS))


def test_irrelevant_list_equals_no_list():
    assert simulate_events(["unknown-item"]) == simulate_events([])


def test_relevant_lists_earn_more_orders(events):
    order_counts = [len({line["order_id"] for line in list_purchases(each)}) for each in (events, simulate_events([]))]
    assert order_counts[0] > 1.5 * order_counts[1] > 0


def test_click_names_the_list_of_its_page(events):
    clicks = {(event["event_type"], event["recommendation_id"]) for event in events if "recommendation_id" in event}
    assert clicks == {("view", "product-list"), ("cart", "cart-list")}


def test_order_has_the_cart_at_catalogue_prices(events):
    purchases = list_purchases(events)
    buyer_ids = {line["session_id"] for line in purchases}
    cart_events = [event for event in events if event["event_type"] == "cart" and event["session_id"] in buyer_ids]
    expected = [(f"order-{each['session_id']}", each["item_id"], ITEMS[each["item_id"]].price) for each in cart_events]
    assert [(line["order_id"], line["item_id"], line["value"]) for line in purchases] == expected

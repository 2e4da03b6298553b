"""A shop whose visitors compare phones, and then order one with its case and a charger."""

import random
from functools import cache
from string import digits

from nextpick.records.metadata import SideFeatures
from tests.support.synthetic_events import START_TIME, build_event_frame, train_release

FEED = "bought_together"
PHONE_COUNT = 24
CHARGER_COUNT = 4  # phone n takes charger n mod 4


def generate_order_rows(order_count=480, start_time=START_TIME, case_offset=0):
    """Yield sessions of four views and an order. Phone n is ordered with case n + `case_offset`."""
    rng = random.Random(start_time)
    for order in range(order_count):
        phone, session_id = order % PHONE_COUNT, f"{start_time}-{order}"
        accessories = [f"case{(phone + case_offset) % PHONE_COUNT}", f"charger{phone % CHARGER_COUNT}"]
        purchases = [f"phone{phone}", *rng.sample(accessories, rng.choice([1, 2]))]
        events = [(f"phone{number}", "view") for number in rng.sample(range(PHONE_COUNT), 4)]
        for index, (name, event_type) in enumerate(events + [(name, "purchase") for name in purchases]):
            yield {
                "session_id": session_id,
                "item_id": f"item-{name}",
                "event_type": event_type,
                "timestamp": start_time + 10 * order + index,
            }


def generate_order_events(**options):
    return build_event_frame(generate_order_rows(**options))


@cache
def train_cart_release():
    events = generate_order_events()
    items = {each: {"item_id": each, "categories": [each.rstrip(digits)]} for each in events["item_id"].unique()}
    return train_release(events, [], feed_name=FEED, side_features=SideFeatures(items))

"""The report equals a plain loop over a random shop's events, which are stored shuffled and with duplicates."""

import random
from collections import Counter, defaultdict

import pytest

from nextpick.config.settings import Duration
from tests.support.shop_history import EVEN_SPLIT, build_shop_report, make_event, make_exposure

WINDOW_SECONDS, TIMEOUT_SECONDS = 1500, 400


def generate_shop(rng):
    """Return the impressions and the distinct events, oldest first. Each refund has the `purchase` that it reverses."""
    impressions, events, purchases = [], [], []
    for time in range(0, 12_000, 10):
        # A device is anonymous, belongs to one user, or is shared by two.
        device = rng.randrange(24)
        user_ids = [[], [f"u{device % 5}"], [f"u{device % 5}", f"u{device}"]][device % 3]
        ids = {"session_id": f"s{device}", "user_id": rng.choice([None, *user_ids])}
        if ids["user_id"] and rng.random() < 0.2:
            ids["session_id"] = None
        row_type = rng.choice(["impression", "impression", "view", "view", "cart", "purchase", "purchase", "refund"])
        if row_type == "impression":
            impressions.append(make_exposure(rng.choice(list(EVEN_SPLIT)), time, placement=rng.choice("xyz"), **ids))
        elif row_type == "refund" and purchases:
            purchase = purchases.pop(rng.randrange(len(purchases)))
            fields = {"order_id": purchase["order_id"], "value": rng.choice([-1, 1]) * rng.randint(1, 9)}
            events.append(make_event(row_type, time, purchase["item_id"], **ids, **fields) | {"purchase": purchase})
        elif row_type != "refund":
            fields = {"event_id": rng.choice([None, f"e{time}"]), **ids}
            if impressions and rng.random() < (0.7 if row_type == "view" else 0.1):
                fields["recommendation_id"] = rng.choice([*impressions[-9:], {"recommendation_id": "unknown"}])[
                    "recommendation_id"
                ]
            if row_type == "purchase":
                fields["order_id"] = rng.choice([None, f"o{time}"])
            for item_id in rng.sample("abcd", rng.randint(1, 2)):
                events.append(make_event(row_type, time, item_id, value=rng.randint(10, 99), **fields))
                if fields.get("order_id"):
                    purchases.append(events[-1])
    return impressions, events


def get_visitor(row, rows):
    logins = {}
    for other in rows:
        if row["session_id"] and other["session_id"] == row["session_id"] and other["user_id"]:
            logins.setdefault(other["user_id"], other["timestamp"])
    earlier_logins = [user_id for user_id, time in logins.items() if time <= row["timestamp"]]
    return row["user_id"] or [row["session_id"], *list(logins)[:1], *earlier_logins][-1]


def compute_expected_totals(impressions, events):
    rows = sorted(impressions + events, key=lambda row: row["timestamp"])
    placement_by_id = {row["recommendation_id"]: row["placement"] for row in impressions}
    first_exposures, last_clicks, last_times, session_numbers = {}, {}, {}, Counter()
    clicks, orders, carts, revenue = defaultdict(set), defaultdict(set), Counter(), Counter()
    credited_names = {}  # by the `id` of a purchase: its placement and its variant
    for row in rows:
        visitor, time = get_visitor(row, rows), row["timestamp"]
        if "placement" in row:
            first_exposures.setdefault(visitor, row["variant"])
            continue
        session = row["session_id"] or row["user_id"]
        session_numbers[session] += time - last_times.get(session, time) > TIMEOUT_SECONDS
        last_times[session] = time
        if placement := placement_by_id.get(row.get("recommendation_id")):
            clicks[placement].add(row["recommendation_id"])
            last_clicks[visitor, row["item_id"]] = placement, time
        placement, click_time = last_clicks.get((visitor, row["item_id"]), (None, 0))
        placement = placement if time - click_time <= WINDOW_SECONDS else None
        if row["event_type"] == "cart":
            carts[placement] += 1
        elif row["event_type"] == "purchase":
            credited_names[id(row)] = placement, first_exposures.get(visitor)
            for name in credited_names[id(row)]:
                orders[name].add(row["order_id"] or (session, session_numbers[session], visitor))
                revenue[name] += row["value"]
        elif row["event_type"] == "refund":
            for name in credited_names[id(row["purchase"])]:
                revenue[name] -= abs(row["value"])
    impression_counts, unit_counts = Counter(placement_by_id.values()), Counter(first_exposures.values())
    return {
        name: (count, len(clicks[name]), carts[name], len(orders[name]), revenue[name])
        for name, count in impression_counts.items()
    } | {name: (count, len(orders[name]), revenue[name]) for name, count in unit_counts.items()}


@pytest.mark.parametrize("seed", range(8))
def test_report_equals_plain_count(tmp_path, seed):
    impressions, events = generate_shop(rng := random.Random(seed))
    stored = [{name: value for name, value in event.items() if name != "purchase"} for event in events]
    stored += rng.sample(stored, 100)
    stored += [row | {"timestamp": row["timestamp"] + 0.001} for row in rng.sample(stored, 100) if row.get("event_id")]
    rng.shuffle(stored)
    settings = {"attribution_window": Duration(WINDOW_SECONDS), "session_timeout": Duration(TIMEOUT_SECONDS)}
    report = build_shop_report(tmp_path, impressions + impressions[::7], stored[::2], stored[1::2], **settings)
    assert compute_expected_totals(impressions, events) == {
        name: (each.impression_count, each.click_count, each.cart_count, each.order_count, each.revenue)
        for name, each in report.placements.items()
    } | {
        name: (each.unit_count, each.order_count, each.revenue)
        for name, each in report.experiments["test"].variants.items()
    }

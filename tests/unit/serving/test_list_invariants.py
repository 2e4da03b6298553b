"""Seeded shops that combine groups, markets, rules, exploration, feedback, paging and the online ranker."""

import random
from collections import Counter
from math import isfinite

import msgspec
import pytest

from nextpick.config.rules import Rules
from nextpick.records.metadata import validate_metadata
from nextpick.serving.paging import PageCache
from nextpick.serving.request_handling import EMPTY_SESSION, SessionSnapshot, answer_requests, resolve_request
from nextpick.serving.requests import RankRequest, RecommendationRequest
from tests.support.serving import StreamHarness, View
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata

ITEM_IDS = [f"item-{number}" for number in range(ITEM_COUNT + 15)]  # The release lacks the last 15.
MARKETS = None, "de", "fr"  # No item has overrides for "fr".
EVENT_TYPES = *["view"] * 5, "purchase", "dislike"
# Each is a mode and a seed. An odd seed sets `exclude = "seen"`, and the seed 0 has no groups.
SHOPS = ("no release", 2), ("inactive", 1), ("active", 0), ("active", 2)
SESSION_COUNT = 30


def generate_rules(rng):
    rules = {
        "where": {"any_of": [{"price": {"max": rng.randrange(80)}}, {"brand": "b1"}]},
        "pins": rng.sample(ITEM_IDS, 3),
        "boosts": [{"where": {"brand": "b2"}, "by": 5}],
        "at_most": {"brand": rng.choice([2, 6])},
        "same_as_current": [rng.choice(["brand", "categories"])],
    }
    return {name: rule for name, rule in rules.items() if rng.random() < 0.3}


class RandomShop(StreamHarness):
    """Keeps its own copy of the catalogue and of each session, from which it computes the allowed items."""

    def __init__(self, release, seed, is_ranker_active):
        self.rng, self.items, self.views, self.cache = random.Random(seed), {}, {}, PageCache()
        self.exclude = ["current", "seen"][seed % 2]
        super().__init__(release, explore=0.2, count=10, exclude=self.exclude)
        for item_id in ITEM_IDS:
            self.update_item(item_id, self.rng.choice([None, f"g{self.rng.randrange(12)}"]) if seed else None)
        if release:
            self.match_new_items()
        if is_ranker_active:
            self.activate_ranker()
        for number in range(30):  # so that new items are trending, and are successors of known ones
            new_number = ITEM_COUNT + number % 5
            self.send_views(*((f"launch-{number}", item) for item in (number % 5, new_number, new_number + 5)))

    def update_item(self, item_id, group_id):
        rng, fields = self.rng, {"group_id": group_id} if group_id else {}
        overrides = {"available": rng.random() < 0.7, "price": float(rng.randrange(80))}
        fields |= {"available": rng.random() < 0.85, "markets": {"de": overrides} if rng.random() < 0.5 else {}}
        self.items[item_id] = build_item_metadata(ITEM_IDS.index(item_id) % ITEM_COUNT, item_id=item_id, **fields)
        self.catalogue.put_item(validate_metadata(self.items[item_id], "item"))

    def generate_view(self, session_id):
        rng, seconds = self.rng, len(self.views.get(session_id, ()))
        number, event_type = rng.randrange(len(ITEM_IDS)), rng.choice(EVENT_TYPES)
        return View(session_id, number, seconds, event_type=event_type, market=rng.choice(MARKETS))

    def start_session(self, session_id):
        """Send up to four events, and return the parameters of a request in that session."""
        for _ in range(self.rng.randrange(5)):
            self.views.setdefault(session_id, []).append(view := self.generate_view(session_id))
            self.send_views(view)
        excluded_ids = self.rng.sample(ITEM_IDS, self.rng.choice([0, 0, 4]))
        fields = {"session_id": session_id, "market": self.rng.choice(MARKETS[1:]), "exclude_items": excluded_ids}
        fields |= {"item_id": self.rng.choice(ITEM_IDS)} if self.rng.random() < 0.5 else {}
        return fields | {"rules": generate_rules(self.rng)}

    def send_request(self, fields, count=10):
        request = msgspec.convert(fields, RankRequest if "candidates" in fields else RecommendationRequest)
        session = self.sessions.get(request.session_id)
        snapshot = SessionSnapshot(session.get_interactions(), session.length) if session else EMPTY_SESSION
        resolved = resolve_request(request, 1800, snapshot)
        return answer_requests(self.router.get_pipeline(), [resolved], count, self.cache)[0]

    def get_group(self, item_id):
        return self.items[item_id].get("group_id", item_id)

    def list_remaining_views(self, views):
        """Return the item ids of the `views` that neither are nor precede a dislike of their group."""
        item_ids = []
        for view in views:
            item_ids.append(item_id := f"item-{view.item}")
            if view.event_type == "dislike":
                item_ids = [each for each in item_ids if self.get_group(each) != self.get_group(item_id)]
        return item_ids

    def list_allowed_items(self, fields):
        views, rules = self.views.get(fields["session_id"], []), fields["rules"]
        seen_ids = [f"item-{view.item}" for view in views] + ([fields["item_id"]] if "item_id" in fields else [])
        excluded_ids = [f"item-{view.item}" for view in views if view.event_type != "view"]
        if views and "item_id" not in fields:  # After a dislike, the latest view that remains is in view too.
            excluded_ids += self.list_remaining_views(views)[-1:]
        excluded_ids += [*(seen_ids if self.exclude == "seen" else seen_ids[-1:]), *fields.get("exclude_items", ())]
        excluded_groups, allowed_ids = set(map(self.get_group, excluded_ids)), []
        for item_id, own_fields in self.items.items():
            item = own_fields | own_fields["markets"].get(fields["market"], {})
            names = rules.get("same_as_current", ()) if seen_ids else ()
            is_allowed = item["available"] and all(item[name] == self.items[seen_ids[-1]][name] for name in names)
            if "where" in rules:
                is_allowed &= item["price"] <= rules["where"]["any_of"][0]["price"]["max"] or item["brand"] == "b1"
            if is_allowed and self.get_group(item_id) not in excluded_groups:
                allowed_ids.append(item_id)
        return allowed_ids

    def assert_valid_list(self, item_ids, scores, fields, count):
        allowed_ids, groups = self.list_allowed_items(fields), list(map(self.get_group, item_ids))
        assert set(item_ids) <= set(allowed_ids), fields
        assert len(set(groups)) == len(groups), fields
        assert_descending_scores(item_ids, scores)
        cap = fields["rules"].get("at_most", {}).get("brand", len(ITEM_IDS))
        brand_counts = Counter(self.items[item_id]["brand"] for item_id in item_ids)
        assert max(brand_counts.values(), default=0) <= cap, fields
        unlisted_ids = [each for each in allowed_ids if self.get_group(each) not in groups]
        has_capacity = [each for each in unlisted_ids if brand_counts[self.items[each]["brand"]] < cap]
        assert len(item_ids) == count or not has_capacity, fields
        if pins := [pin for pin in fields["rules"].get("pins", ()) if pin in allowed_ids]:
            assert item_ids[0] == pins[0], fields


def assert_descending_scores(item_ids, scores):
    assert len(scores) == len(item_ids) and all(map(isfinite, scores)) and scores == sorted(scores, reverse=True)


@pytest.fixture(scope="module", params=SHOPS, ids=str)
def shop(request, ascending_release):
    mode, seed = request.param
    return RandomShop(None if mode == "no release" else ascending_release, seed, mode == "active")


def test_pages_concatenate_to_a_valid_list(shop):
    for number in range(SESSION_COUNT):
        fields, count, item_ids, scores = shop.start_session(f"paged-{number}"), shop.rng.choice([3, 10, 25]), [], []
        for offset in range(0, 3 * count, count):
            page = shop.send_request(fields | {"offset": offset}, count)
            item_ids, scores = item_ids + page.items, scores + page.scores
            shop.assert_valid_list(item_ids, scores, fields, offset + count)
            shop.send_views(shop.generate_view(f"other-{number}-{offset}"))


def test_ranking_has_each_candidate_once_and_allowed_ones_first(shop):
    for number in range(SESSION_COUNT):
        fields, candidates = shop.start_session(f"ranked-{number}"), shop.rng.choices([*ITEM_IDS, "x", "y"], k=50)
        fields["rules"].pop("at_most", None)
        response = shop.send_request(fields | {"candidates": candidates})
        unknown_ids = [each for each in dict.fromkeys(candidates) if each not in shop.items]
        allowed_ids = set(shop.list_allowed_items(fields)) & set(candidates)
        groups = set(map(shop.get_group, allowed_ids))
        assert sorted(response.items) == sorted(set(candidates))
        assert response.items[len(response.items) - len(unknown_ids) :] == unknown_ids
        assert set(first_ids := response.items[: len(groups)]) <= allowed_ids, fields
        assert set(map(shop.get_group, first_ids)) == groups, fields
        assert_descending_scores(response.items, response.scores)


def test_stream_lists_are_valid_while_rules_and_stock_change(shop):
    for number in range(SESSION_COUNT):
        shop.router.set_rules(msgspec.convert(rules := generate_rules(shop.rng), Rules))
        shop.update_item(item_id := shop.rng.choice(ITEM_IDS), shop.items[item_id].get("group_id"))
        views = [shop.generate_view(f"stream-{number // 4}-{index}") for index in range(8)]
        for view, record in zip(views, shop.send_views(*views), strict=True):
            shop.views.setdefault(view.session_id, []).append(view)
            fields = {"session_id": view.session_id, "market": view.market, "rules": rules}
            shop.assert_valid_list(record.items, record.scores, fields, shop.settings.count)
    shop.router.set_rules(Rules())

"""The CPU time that markets, variants and rules add to each event of the stream, in process and without Kafka."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import batched, islice
from typing import Any, NamedTuple

import msgspec

from benchmarks.datasets import generate_catalogue, load_live_release
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.config.feeds import DEFAULT_FEED, Feed
from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.records.events import Event, serialize_context
from nextpick.records.metadata import Metadata
from nextpick.releases.artifacts import Release
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.feed_set import FeedSet
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.release_loader import ActiveReleases
from nextpick.sessions.session import Session
from nextpick.sessions.sessionizer import Sessionizer
from tests.support.load import disable_garbage_collection, generate_traffic

EVENT_COUNT, BATCH_SIZE, WARM_UP_FRACTION = 100_000, 500, 0.2
MARKETS = [f"market{number}" for number in range(10)]
VARIANT_COUNT = 4


def add_overrides(number: int, item: Metadata) -> list[Metadata]:
    """Each item is sold out in one market, and has another price in the next."""
    sold_out, discounted = (MARKETS[(number + offset) % len(MARKETS)] for offset in (0, 1))
    return [item | {"markets": {sold_out: {"available": False}, discounted: {"price": item["price"] / 2}}}]


def add_variants(number: int, item: Metadata) -> list[Metadata]:
    """As after training on groups, the release knows one variant of each. A third of those are sold out."""
    siblings = [item | {"item_id": f"{item['item_id']}-{size}", "group_id": number} for size in range(1, VARIANT_COUNT)]
    return [item | {"group_id": number, "available": number % 3 > 0}, *siblings]


def add_group(number: int, item: Metadata) -> list[Metadata]:
    """As before training on groups, the release knows every variant. Its adjacent items often share a session."""
    return [item | {"group_id": number // VARIANT_COUNT}]


class Scenario(NamedTuple):
    convert_item: Callable[[int, Metadata], list[Metadata]] = lambda number, item: [item]
    rules: dict[str, Any] | None = None
    has_markets: bool = False
    has_stock_updates: bool = False


SCENARIOS = {
    "No rules, markets or groups": Scenario(),
    "Ten markets": Scenario(add_overrides, has_markets=True),
    "Ten markets, with a stock update in every batch": Scenario(add_overrides, None, True, True),
    "Four variants of each product": Scenario(add_variants),
    "Groups of four that the release was not trained with": Scenario(add_group),
    "`any_of` and `max_age`": Scenario(
        lambda number, item: [item | {"published": time.time() - number % 10 * 86400}],
        {"where": {"any_of": [{"published": {"max_age": "7d"}}, {"price": {"max": 100}}]}},
    ),
    "`same_as_current`, 500 brands": Scenario(rules={"same_as_current": ["brand"]}),
    "`same_as_current`, 500 brands, with a stock update in every batch": Scenario(
        rules={"same_as_current": ["brand"]}, has_stock_updates=True
    ),
    "`same_as_current`, 20 departments": Scenario(
        lambda number, item: [item | {"department": number % 20}], {"same_as_current": ["department"]}
    ),
}


def measure_scenario(
    scenario: Scenario, release: Release, items: list[Metadata], traffic: list[dict[str, Any]]
) -> dict[str, float]:
    feed = Feed(rules=msgspec.convert(scenario.rules or {}, Rules))
    settings, catalogue, counts = Settings(device="cpu", feeds={DEFAULT_FEED: feed}), Catalogue(), OnlineCounts()
    items = [each for number, item in enumerate(items) for each in scenario.convert_item(number, item)]
    for item in items:
        catalogue.put_item(item)
    router = FeedRouter(DEFAULT_FEED, settings, catalogue, counts)
    router.install_releases(ActiveReleases(LoadedRelease(release, settings)))
    feeds, sessionizer, sessions = FeedSet([router], counts), Sessionizer.from_settings(settings), defaultdict(Session)
    rng, now = random.Random(0), time.time()
    contexts = defaultdict(lambda: serialize_context({"market": rng.choice(MARKETS)}) if scenario.has_markets else None)
    events = [
        Event(each["item_id"], "view", now + index / 30_000, contexts[each["session_id"]], None, each["session_id"])
        for index, each in enumerate(traffic)
    ]
    cpu_seconds, is_full = [], []
    for batch in batched(events, BATCH_SIZE, strict=False):
        if scenario.has_stock_updates:
            catalogue.put_item(rng.choice(items) | {"stock": rng.random()})
        start_time = time.process_time()
        updates = [sessionizer.apply_event(event, sessions[event.session_id], now) for event in batch]
        [recommendations] = feeds.process_updates(updates).recommendations
        cpu_seconds.append(time.process_time() - start_time)
        is_full += (len(msgspec.json.decode(value)["items"]) == settings.count for value in recommendations.values)
    cpu_seconds = cpu_seconds[round(WARM_UP_FRACTION * len(cpu_seconds)) :]
    return {
        "microseconds_per_event": 1e6 * sum(cpu_seconds) / len(cpu_seconds) / BATCH_SIZE,
        "full_list_fraction": sum(is_full) / len(is_full),
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--events", type=int, default=EVENT_COUNT, help="events for each scenario")
    arguments = parser.parse_args()
    dataset = get_dataset(arguments)
    results = create_result_writer("catalogue", arguments, arguments.events == EVENT_COUNT)
    store = dataset.ensure_trained_store()
    release, items = load_live_release(store), list(generate_catalogue(store).values())
    traffic = generate_traffic(dataset.read_test_item_ids(), concurrent_session_count=2000)
    traffic = list(islice(traffic, arguments.events))
    rows = []
    for name, scenario in SCENARIOS.items():
        with disable_garbage_collection():
            rows.append({"name": name} | measure_scenario(scenario, release, items, traffic))
    results.write_entry("stream", {"scenarios": rows})


if __name__ == "__main__":
    main()

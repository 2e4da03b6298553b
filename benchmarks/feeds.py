"""What further feeds cost, Kafka to Kafka, on a shop's log and on a news log with users, timestamps and new items."""

import sys
from argparse import Namespace
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from shutil import copytree
from typing import Any, NamedTuple

import numpy as np

from benchmarks.contenders import Contender
from benchmarks.datasets import Dataset, create_temporary_directory
from benchmarks.options import create_parser, create_result_writer
from benchmarks.throughput import add_user_ids, measure_throughputs, start_suspended_service
from nextpick.config.feeds import DEFAULT_FEED
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.pseudonym_key import load_or_create_key
from nextpick.utils.progress import print_table
from tests.support.deployment import Deployment, run_kafka_broker
from tests.support.load import generate_traffic

EXTRA_FEEDS = "for_you", "similar"
# The first sample may follow work that is not yet published, which would flatter a fast service on a short backlog.
SHOP_BACKLOG_SIZE, EVENTS_PER_USER = 300_000, 20

type Events = list[dict[str, Any]]


class Scenario(NamedTuple):
    dataset_name: str
    events: Events
    extra_feeds: tuple[str, ...] = ()
    has_ranker: bool = True


def build_scenarios(shop: Dataset, news: Dataset, scale: float) -> dict[tuple[str, str], Scenario]:
    """Return the scenarios by dataset name and configuration name."""
    anonymous = list(islice(generate_traffic(shop.read_test_item_ids()), round(scale * SHOP_BACKLOG_SIZE)))
    news_log = news.read_events("test").sort("timestamp", maintain_order=True)
    news_log = news_log.select("session_id", "user_id", "item_id", "timestamp").with_row_index("event_id")
    news_events = news_log.head(round(scale * news_log.height)).to_dicts()
    scenarios = {}
    for name, events, events_without_ranker in (
        (shop.name, list(add_user_ids(anonymous, len(anonymous) // EVENTS_PER_USER)), anonymous),
        (news.name, news_events, news_events),
    ):
        scenarios[name, "next"] = Scenario(name, events)
        scenarios[name, "three_feeds"] = Scenario(name, events, EXTRA_FEEDS)
        scenarios[name, "without_ranker"] = Scenario(name, events_without_ranker, has_ranker=False)
    return scenarios


def merge_stores(dataset: Dataset, store: Path) -> None:
    """Copy the cached release of each feed to `store`. They are trained with one pseudonym key, as a store has one."""
    key = load_or_create_key(ObjectStore(str(dataset.ensure_trained_store())))
    for feed in DEFAULT_FEED, *EXTRA_FEEDS:
        load_or_create_key(ObjectStore(str(dataset.get_store_path(feed))), key)
        copytree(dataset.ensure_trained_store(feed), store, dirs_exist_ok=True)


def measure_round(scenarios: list[Scenario], brokers: str, directory: Path) -> list[float]:
    """Return the events per CPU second of each of `scenarios`. An event counts once, however many feeds answer it."""
    with ExitStack() as stack:
        runs = []
        for scenario in scenarios:
            deployment = stack.enter_context(Deployment(brokers, directory, directory / scenario.dataset_name))
            settings = [f"online_ranker = {str(scenario.has_ranker).lower()}"]
            settings += [f"[feeds.{feed}]" for feed in scenario.extra_feeds]
            (deployment.directory / "nextpick.toml").write_text("\n".join(settings))
            deployment.run_command("topics")
            deployment.send_events(scenario.events)
            contender = Contender(len(scenario.events), extra_feeds=scenario.extra_feeds)
            runs.append(start_suspended_service(deployment, contender))
        return measure_throughputs(runs)


def parse_arguments() -> Namespace:
    parser = create_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1, help="the fraction of each backlog to use")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    results = create_result_writer("feeds", arguments, arguments.scale == 1)
    shop, news = (
        Dataset(arguments.data.absolute(), name, arguments.keep.absolute()) for name in (arguments.log, "globo")
    )
    scenarios, rounds = build_scenarios(shop, news, arguments.scale), []
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        for dataset in shop, news:
            merge_stores(dataset, directory / dataset.name)
        for _ in range(arguments.rounds):
            rounds.append(measure_round(list(scenarios.values()), brokers, directory))
            print(dict(zip(scenarios, map(round, rounds[-1]), strict=True)), file=sys.stderr)
    rates = dict(zip(scenarios, np.transpose(rounds), strict=True))
    # A ratio is taken within each round first.
    summaries = {
        name: {each: round(np.median(rates[name, each])) for each in ("next", "three_feeds", "without_ranker")}
        | {
            "three_feeds_ratio": np.median(rates[name, "three_feeds"] / rates[name, "next"]),
            "without_ranker_ratio": np.median(rates[name, "without_ranker"] / rates[shop.name, "without_ranker"]),
        }
        for name in (shop.name, news.name)
    }
    print_table([{"dataset": name} | summary for name, summary in summaries.items()])
    results.write_entry("throughput", {"round_count": arguments.rounds, "datasets": summaries})


if __name__ == "__main__":
    main()

"""Each feature through Python, HTTP and the command line, on a dataset and on its million-item version."""

import json
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from itertools import islice
from statistics import median
from typing import Any

from benchmarks.datasets import Dataset, create_temporary_directory, ensure_million_item_dataset, generate_catalogue
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.recommender import Recommender
from tests.support.deployment import Deployment, run_kafka_broker
from tests.support.load import Sessions, generate_traffic

MAX_CALL_COUNT, MAX_TOTAL_SECONDS = 200, 2  # for one median
BULK_SESSION_COUNT = 20_000
MAX_SESSION_LENGTH = 20
LONG_LIST_LENGTH, OVERLAP_SESSION_COUNT = 200, 300
SECTIONS = "original", "million", "original_commands", "million_commands"
REQUEST_OPTIONS = {
    "20 items": {},
    "50 items": {"count": 50},
    "200 items": {"count": 200},
    "a filter that keeps 70%": {"rules": {"where": {"price": {"max": 700}}}},
    "a filter that keeps 1%": {"rules": {"where": {"price": {"max": 10}}}},
    "at most 2 of a brand": {"rules": {"at_most": {"brand": 2}}},
    "50 items, at most 2 of a brand": {"count": 50, "rules": {"at_most": {"brand": 2}}},
    "with explanations": {"explain": True},
}

type Timings = Iterator[tuple[str, float]]  # labels, which end with the unit, and values
type ItemsById = dict[str, dict[str, Any]]


def time_call(function: Callable[..., Any], *arguments: object, **options: object) -> float:
    start_time = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start_time


def time_requests(interface: str, send_request: Callable[..., Any], sessions: Sessions) -> Timings:
    for label, options in REQUEST_OPTIONS.items():
        durations: list[float] = []
        while len(durations) < MAX_CALL_COUNT and sum(durations[1:]) < MAX_TOTAL_SECONDS:
            durations.append(time_call(send_request, items=sessions[len(durations)][:MAX_SESSION_LENGTH], **options))
        yield f"{interface}: {label}, ms", 1000 * median(durations)


def time_python_api(store_url: str, catalogue: ItemsById, sessions: Sessions) -> Timings:
    start_time, recommender = time.perf_counter(), Recommender.load(store_url, use_kafka=False, device="cpu")
    yield "Python: load a release, s", time.perf_counter() - start_time
    batch = [session[:MAX_SESSION_LENGTH] for session in sessions[:BULK_SESSION_COUNT]]
    yield "Python: a batch of sessions, µs each", time_call(recommender.recommend_many, batch) / len(batch) * 1e6
    yield "Python: describe every item, s", time_call(recommender.describe, catalogue.values())
    yield from time_requests("Python", recommender.recommend, sessions)


def measure_overlap(store_url: str, sessions: Sessions) -> Timings:
    """Yield the percentage of the items of `search = "exact"` that the default search finds."""
    batch, lists = [session[:MAX_SESSION_LENGTH] for session in sessions[:OVERLAP_SESSION_COUNT]], []
    for search in "auto", "exact":
        recommender = Recommender.load(store_url, use_kafka=False, device="cpu", search=search)
        lists.append([set(response.items) for response in recommender.recommend_many(batch, count=LONG_LIST_LENGTH)])
        del recommender
    overlap_count = sum(len(actual & expected) for actual, expected in zip(*lists, strict=True))
    yield (
        f"Python: {LONG_LIST_LENGTH} items, overlap with exact search, %",
        100 * overlap_count / sum(map(len, lists[1])),
    )


def time_http_api(deployment: Deployment, catalogue: ItemsById, sessions: Sessions) -> Timings:
    def post_json(path: str, body: object) -> None:
        connection.request("POST", f"/v1/{path}", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        content = response.read()
        assert content and response.status < 300, content

    deployment.send_items(catalogue)
    start_time, worker = time.perf_counter(), deployment.start_worker("--device", "cpu", wait=False)
    worker.wait_for_output("Worker ready", 300)
    yield "Kafka: start a worker with the whole catalogue, s", time.perf_counter() - start_time
    connection = HTTPConnection(worker.url.removeprefix("http://"))
    yield from time_requests("HTTP", lambda **request: post_json("recommendations", request), sessions)
    events = islice(generate_traffic(sessions, session_prefix="h"), MAX_CALL_COUNT)
    yield "HTTP: send an event, ms", 1000 * median(time_call(post_json, "events", event) for event in events)
    worker.stop(timeout_seconds=30)


def time_commands(deployment: Deployment, dataset: Dataset) -> Timings:
    for command in "check", "import", "send":
        flags = ("--store", deployment.directory / "history") if command == "import" else ()
        seconds = time_call(deployment.run_command, command, dataset.get_path("train"), *flags)
        yield f"CLI: {command} the training events, s", seconds
    yield "CLI: releases list, s", time_call(deployment.list_releases)


def time_interfaces(deployment: Deployment, dataset: Dataset) -> Timings:
    sessions, catalogue = dataset.read_test_item_ids(), generate_catalogue(deployment.store)
    yield from time_python_api(deployment.store, catalogue, sessions)
    yield from measure_overlap(deployment.store, sessions)
    yield from time_http_api(deployment, catalogue, sessions)


def main() -> None:
    arguments = create_parser(__doc__, SECTIONS).parse_args()
    source, results = get_dataset(arguments), create_result_writer("interfaces", arguments)
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        for section in arguments.only:
            dataset = ensure_million_item_dataset(source) if section.startswith("million") else source
            measure = time_commands if section.endswith("commands") else time_interfaces
            with Deployment(brokers, directory, dataset.ensure_trained_store()) as deployment:
                deployment.run_command("topics")
                results.write_entry(section, dict(measure(deployment, dataset)))


if __name__ == "__main__":
    main()

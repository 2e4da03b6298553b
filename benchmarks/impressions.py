"""HTTP latency with and without a placement, whose requests are assigned to a variant and logged."""

import json
import shutil
from contextlib import ExitStack
from itertools import islice
from typing import Any
from urllib.parse import urlencode

import numpy as np
import uvloop

from benchmarks.datasets import create_temporary_directory
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.shop import run_http_load
from benchmarks.throughput import get_cpu_seconds
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import Deployment, read_metric, run_kafka_broker, wait_until
from tests.support.load import Sessions, disable_garbage_collection, generate_traffic

DEFAULT_RATE, DEFAULT_PERIOD_COUNT = 500, 24
PERIOD_SECONDS, WARM_UP_SECONDS = 5, 0.5
SESSION_EVENT_COUNT = 20_000
# Both variants have the same feed, so that the two kinds of request need the same scoring.
SETTINGS = """[experiments.benchmark]
placement = "product"
variants = { control = { percent = 50, feed = "next" }, treatment = { percent = 50, feed = "next" } }
"""


def measure_latencies(
    deployment: Deployment, worker: ChildProcess, sessions: Sessions, requests_per_second: int, period_count: int
) -> dict[str, Any]:
    """Alternate periods in the order without, with, with, without, so that a drift affects both alike."""
    traffic = generate_traffic(sessions, concurrent_session_count=SESSION_EVENT_COUNT // 2)
    deployment.send_events(islice(traffic, SESSION_EVENT_COUNT))
    wait_until(lambda: read_metric(worker, "answered_total") == SESSION_EVENT_COUNT)
    events = list(islice(traffic, requests_per_second * PERIOD_SECONDS))
    latencies: dict[str, list[float]] = {"without": [], "with": []}
    cpu_seconds = dict.fromkeys(latencies, 0.0)

    def run_period(name: str) -> list[float]:
        parameters = {"placement": "product"} if name == "with" else {}
        paths = [f"/v1/recommendations?{urlencode(event | parameters)}" for event in events]
        with disable_garbage_collection():
            return uvloop.run(run_http_load(worker.url, paths, requests_per_second))

    run_period("with")
    for index in range(period_count):
        name, start_cpu_seconds = "with" if index % 4 in (1, 2) else "without", get_cpu_seconds(worker)
        latencies[name] += run_period(name)[int(requests_per_second * WARM_UP_SECONDS) :]
        cpu_seconds[name] += get_cpu_seconds(worker) - start_cpu_seconds
    request_count = len(events) * period_count // 2
    totals = json.loads(deployment.run_command("report", "--json").stdout)["placements"]["product"]
    assert totals["impression_count"] == request_count + len(events), totals
    return {"requests_per_second": requests_per_second} | {
        name: {f"p{percent}_ms": np.percentile(values, percent) for percent in (50, 90, 99)}
        | {"cpu_microseconds": cpu_seconds[name] / request_count * 1e6}
        for name, values in latencies.items()
    }


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rate", type=int, default=DEFAULT_RATE, help="HTTP requests a second")
    parser.add_argument("--periods", type=int, default=DEFAULT_PERIOD_COUNT, help="number of periods; a multiple of 4")
    parser.add_argument("--brokers", help="address of a running broker; by default one is started")
    arguments = parser.parse_args()
    has_documented_method = (arguments.rate, arguments.periods) == (DEFAULT_RATE, DEFAULT_PERIOD_COUNT)
    dataset, results = get_dataset(arguments), create_result_writer("impressions", arguments, has_documented_method)
    with create_temporary_directory() as directory, ExitStack() as resources:
        # The report writes the history, so it needs a copy of the cached store.
        store = shutil.copytree(dataset.ensure_trained_store(), directory / "store")
        brokers = arguments.brokers or resources.enter_context(run_kafka_broker(directory))
        deployment = resources.enter_context(Deployment(brokers, directory, store))
        (deployment.directory / "nextpick.toml").write_text(SETTINGS)
        worker, sessions = deployment.start_worker("--device", "cpu"), dataset.read_test_item_ids()
        results.write_entry("http", measure_latencies(deployment, worker, sessions, arguments.rate, arguments.periods))


if __name__ == "__main__":
    main()

"""What a shop's pages depend on: HTTP latency under load, the delay of catalogue updates, and filtered lists."""

import asyncio
import json
import time
from collections.abc import Sequence
from itertools import islice
from typing import Any
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import uvloop

from benchmarks.datasets import create_temporary_directory, generate_catalogue
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.recommender import Recommender
from nextpick.serving.batches import RecommendationQuery
from nextpick.sessions.session import Interaction
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import Deployment, read_metric, run_kafka_broker, wait_until
from tests.support.load import Sessions, disable_garbage_collection, generate_traffic

K = 20
UPDATE_COUNT = 10
CONNECTION_COUNT = 64
HTTP_DURATION_SECONDS, HTTP_WARM_UP_SECONDS = 20, 2
FILTERED_SESSION_COUNT = 2000
MAX_PRICES = 10, 100, 700  # prices are uniform up to 1,000

type ItemsById = dict[str, dict[str, Any]]


def request_item_ids(worker: ChildProcess, item_id: str) -> list[str]:
    with urlopen(f"{worker.url}/v1/recommendations?{urlencode({'item_id': item_id})}") as response:
        return json.load(response)["items"]


def measure_update_delays(
    deployment: Deployment, worker: ChildProcess, catalogue: ItemsById, sessions: Sessions
) -> dict[str, float]:
    """Return the longest times from producing an item record to the first response that reflects it."""

    def time_update(viewed_id: str, metadata: dict[str, Any], expect_listed: bool) -> float:
        start_time, item_id = time.monotonic(), metadata["item_id"]
        deployment.send_items({item_id: metadata})
        wait_until(lambda: (item_id in request_item_ids(worker, viewed_id)) == expect_listed, interval_seconds=0.005)
        return time.monotonic() - start_time

    removal_delays, addition_delays = [], []
    for number, (viewed_id, *_) in enumerate(sessions[:UPDATE_COUNT]):
        top_item = catalogue[request_item_ids(worker, viewed_id)[0]]
        removal_delays.append(time_update(viewed_id, top_item | {"available": False}, expect_listed=False))
        new_item = catalogue[viewed_id] | {"item_id": f"new-{number}"}
        addition_delays.append(time_update(viewed_id, new_item, expect_listed=True))
    return {"unavailable_seconds": max(removal_delays), "new_item_seconds": max(addition_delays)}


def measure_filters(store_url: str, catalogue: ItemsById, sessions: Sessions) -> list[dict[str, float]]:
    """Compare filtered lists with scoring every item in fp32 and filtering afterwards."""
    recommender = Recommender.load(store_url, use_kafka=False, device="cpu", exclude="none")
    recommender.describe(catalogue.values())
    release, sessions = recommender.pipeline.release, [each[:20] for each in sessions[:FILTERED_SESSION_COUNT]]
    item_ids = release.item_ids.ids[1:]
    queries = [RecommendationQuery([Interaction(item_id, "view", 0.0) for item_id in each]) for each in sessions]
    score_chunks = []
    for chunk in recommender.pipeline.encode_queries(queries):
        all_items = np.broadcast_to(np.arange(1, len(item_ids) + 1), (len(chunk.query_indices), len(item_ids)))
        score_chunks.extend(release.ensemble.compute_component_scores(chunk.encoded, all_items))
    scores, prices = np.vstack(score_chunks), np.array([catalogue[item_id]["price"] for item_id in item_ids])
    filters = []
    for max_price in MAX_PRICES:
        start_time = time.process_time()
        responses = recommender.recommend_many(sessions, rules={"where": {"price": {"max": max_price}}})
        cpu_seconds = time.process_time() - start_time
        exact_lists = item_ids[np.argpartition(np.where(prices <= max_price, -scores, np.inf), K)[:, :K]]
        pairs = zip(responses, exact_lists, strict=True)
        filters.append(
            {
                "eligible_fraction": (prices <= max_price).mean(),
                "full_list_fraction": np.mean([len(response.items) == K for response in responses]),
                "overlap": np.mean([len(set(response.items) & set(exact)) / K for response, exact in pairs]),
                "microseconds_per_session": cpu_seconds / len(responses) * 1e6,
            }
        )
    return filters


async def run_http_load(
    url: str, paths: list[str], requests_per_second: int, bodies: Sequence[bytes] = ()
) -> list[float]:
    """Return each request's milliseconds from its due time, which avoids coordinated omission.

    It uses raw sockets, because an HTTP client would take much of the CPU that the worker needs. With `bodies`,
    the requests are POSTs.
    """
    host, port = url.removeprefix("http://").split(":")
    idle_connections: asyncio.Queue[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = asyncio.Queue()
    for _ in range(CONNECTION_COUNT):
        idle_connections.put_nowait(await asyncio.open_connection(host, int(port)))

    async def send_request(index: int, due_time: float) -> float:
        reader, writer = connection = await idle_connections.get()
        head = f"{paths[index]} HTTP/1.1\r\nHost: {host}\r\n"
        if bodies:
            writer.write(f"POST {head}Content-Length: {len(bodies[index])}\r\n\r\n".encode() + bodies[index])
        else:
            writer.write(f"GET {head}\r\n".encode())
        headers = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(headers.lower().partition(b"content-length:")[2].split()[0]))
        assert headers.startswith(b"HTTP/1.1 200") and b'"fallback"' not in body, body
        idle_connections.put_nowait(connection)
        return (time.monotonic() - due_time) * 1000

    start_time, tasks = time.monotonic(), []
    for index in range(len(paths)):
        due_time = start_time + index / requests_per_second
        while (delay := due_time - time.monotonic()) > 0:
            await asyncio.sleep(delay)
        tasks.append(asyncio.create_task(send_request(index, due_time)))
    return await asyncio.gather(*tasks)


def measure_http_latency(
    deployment: Deployment, worker: ChildProcess, sessions: Sessions, requests_per_second: int
) -> dict[str, float]:
    """Each request names a session that the worker holds, and a viewed item whose event it has not received."""
    events = list(islice(generate_traffic(sessions, concurrent_session_count=20_000), 60_000))
    sent_count = len(events) - requests_per_second * HTTP_DURATION_SECONDS
    deployment.send_events(events[:sent_count])
    wait_until(lambda: read_metric(worker, "answered_total") == sent_count)
    paths = [f"/v1/recommendations?{urlencode(event)}" for event in events[sent_count:]]
    with disable_garbage_collection():
        latencies = uvloop.run(run_http_load(worker.url, paths, requests_per_second))
    latencies = latencies[requests_per_second * HTTP_WARM_UP_SECONDS :]
    percentiles = {f"p{percent}_ms": np.percentile(latencies, percent) for percent in (50, 90, 99)}
    return {"requests_per_second": requests_per_second} | percentiles


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--rate", type=int, default=1100, help="HTTP requests a second")
    arguments = parser.parse_args()
    dataset, results = get_dataset(arguments), create_result_writer("shop", arguments)
    store, sessions = dataset.ensure_trained_store(), dataset.read_test_item_ids()
    catalogue = generate_catalogue(store)
    with (
        create_temporary_directory() as directory,
        run_kafka_broker(directory) as brokers,
        Deployment(brokers, directory, store) as deployment,
    ):
        deployment.run_command("topics")
        deployment.send_items(catalogue)
        worker = deployment.start_worker("--device", "cpu")
        results.write_entry("http", measure_http_latency(deployment, worker, sessions, arguments.rate))
        results.write_entry("catalogue updates", measure_update_delays(deployment, worker, catalogue, sessions))
    results.write_entry("filters", {"filters": measure_filters(str(store), catalogue, sessions)})


if __name__ == "__main__":
    main()

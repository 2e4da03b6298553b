"""The latency of /v1/rank under load, and the time and memory of `nextpick recommend` for a million users."""

import os
import random
import shutil
import time
from argparse import Namespace
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np
import polars as pl
import psutil
import uvloop

from benchmarks.datasets import Dataset, create_temporary_directory, generate_catalogue, measure_command
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.shop import HTTP_DURATION_SECONDS, HTTP_WARM_UP_SECONDS, run_http_load
from nextpick.data.event_files import EVENT_FRAME_SCHEMA
from nextpick.storage.history import MAX_MERGED_PART_EVENTS, History
from nextpick.storage.object_store import ObjectStore
from tests.support.deployment import Deployment, read_metric, run_kafka_broker, wait_until
from tests.support.load import disable_garbage_collection, generate_traffic

CANDIDATE_COUNT, REQUESTS_PER_SECOND = 500, 500
SESSION_EVENT_COUNT = 10_000
USER_COUNT, EVENTS_PER_USER = 1_000_000, 10
HISTORY_SECONDS = 20 * 86400


def measure_rank(dataset: Dataset, brokers: str, directory: Path, arguments: Namespace) -> dict[str, float]:
    """Each request names a session that the worker holds, and random candidates. The worker is pinned to one core."""
    store, rng = dataset.ensure_trained_store(), random.Random(0)
    catalogue = generate_catalogue(store, unavailable_fraction=0.05, new_fraction=0.01)
    events, item_ids = list(islice(generate_traffic(dataset.read_test_item_ids()), SESSION_EVENT_COUNT)), [*catalogue]
    bodies = [
        msgspec.json.encode({"session_id": each["session_id"], "candidates": rng.sample(item_ids, CANDIDATE_COUNT)})
        for each in rng.choices(events, k=arguments.rate * arguments.seconds)
    ]
    with Deployment(brokers, directory, store) as deployment:
        deployment.run_command("topics")
        deployment.send_items(catalogue)
        worker = deployment.start_worker("--device", "cpu")
        deployment.send_events(events)
        wait_until(lambda: read_metric(worker, "answered_total") == len(events))
        process = psutil.Process(worker.process.pid)
        for thread in process.threads():
            os.sched_setaffinity(thread.id, {max(os.sched_getaffinity(0))})
        start_cpu_seconds = sum(process.cpu_times()[:2])
        with disable_garbage_collection():
            latencies = uvloop.run(run_http_load(worker.url, ["/v1/rank"] * len(bodies), arguments.rate, bodies))
        cpu_ms = (sum(process.cpu_times()[:2]) - start_cpu_seconds) / len(bodies) * 1000
    p50_ms, p99_ms = np.percentile(latencies[arguments.rate * HTTP_WARM_UP_SECONDS :], [50, 99])
    load = {"candidate_count": CANDIDATE_COUNT, "requests_per_second": arguments.rate}
    return load | {"p50_ms": p50_ms, "p99_ms": p99_ms, "cpu_ms": cpu_ms}


def write_user_history(store: Path, dataset: Dataset, user_count: int) -> None:
    """Give each user consecutive training events, in two recent sessions. The first event is a purchase."""
    item_ids, history = dataset.read_events("train")["item_id"], History(ObjectStore(str(store)))
    history.refresh()
    row, event_count, start_time = pl.col("row"), user_count * EVENTS_PER_USER, time.time() - HISTORY_SECONDS
    for start in range(0, event_count, MAX_MERGED_PART_EVENTS):
        rows = np.arange(start, min(event_count, start + MAX_MERGED_PART_EVENTS))
        timestamp = start_time + row * (HISTORY_SECONDS / event_count)
        events = pl.DataFrame({"row": rows, "item_id": item_ids.gather(rows % len(item_ids))}).select(
            "item_id",
            event_type=pl.when(row % EVENTS_PER_USER == 0).then(pl.lit("purchase")).otherwise(pl.lit("view")),
            session_id=pl.format("session-{}", row // (EVENTS_PER_USER // 2)),
            user_id=pl.format("user-{}", row // EVENTS_PER_USER),
            timestamp=timestamp,
            arrived=timestamp,
        )
        assert history.commit_events(pl.concat([pl.DataFrame(schema=EVENT_FRAME_SCHEMA), events], how="diagonal"))


def measure_batch(dataset: Dataset, feed: str, brokers: str, directory: Path, user_count: int) -> dict[str, float]:
    store, output = directory / f"store-{feed}", directory / "lists.parquet"
    shutil.copytree(dataset.ensure_trained_store(feed), store)
    write_user_history(store, dataset, user_count)
    with Deployment(brokers, directory, store) as deployment:
        deployment.run_command("topics")
        deployment.send_items(generate_catalogue(dataset.ensure_trained_store(), unavailable_fraction=0.05))
        flags = "--store", store, "--brokers", brokers, "--prefix", deployment.prefix, "--device", "cpu"
        result = measure_command("recommend", "--feed", feed, "--all-users", "--output", output, *flags)
    assert pl.scan_parquet(output).select(pl.len()).collect().item() == user_count, result.output
    return {"user_count": user_count} | result.resource_usage


def main() -> None:
    parser = create_parser(__doc__, ["rank", "next", "for_you"])
    parser.add_argument("--rate", type=int, default=REQUESTS_PER_SECOND, help="rank requests a second")
    parser.add_argument("--seconds", type=int, default=HTTP_DURATION_SECONDS, help="the duration of the rank load")
    parser.add_argument("--users", type=int, default=USER_COUNT, help="users for `nextpick recommend`")
    arguments = parser.parse_args()
    is_full_size = all(getattr(arguments, name) == parser.get_default(name) for name in ("rate", "seconds", "users"))
    dataset, results = get_dataset(arguments), create_result_writer("pages", arguments, is_full_size)
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        for section in arguments.only:
            if section == "rank":
                results.write_entry(section, measure_rank(dataset, brokers, directory, arguments))
            else:
                results.write_entry(section, measure_batch(dataset, section, brokers, directory, arguments.users))


if __name__ == "__main__":
    main()

"""Model updates under load: repeated swaps, the delay of a promotion, and the automatic rollback of a bad canary."""

import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from shutil import copytree
from threading import Event
from typing import Any

import msgspec
import numpy as np

from benchmarks.datasets import create_temporary_directory, load_live_release
from benchmarks.memory import get_resident_bytes
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.config.settings import Settings
from nextpick.recommender import Recommender
from nextpick.releases.artifacts import ITEM_EMBEDDINGS, Release
from nextpick.storage.object_names import generate_name
from nextpick.streams.kafka.topics import compute_partition
from tests.support.deployment import Deployment, run_kafka_broker
from tests.support.load import LoadTrace, Sessions, generate_traffic, run_load
from tests.support.releases import promote_release, save_releases

EVENTS_PER_SECOND = 2000
PARTITION_COUNT = 4
SWAP_COUNT, SWAP_INTERVAL_SECONDS, STEADY_SECONDS = 50, 2, 40
WARM_UP_SECONDS = 40  # for Kafka's JVM to compile, and for the number of open sessions to level off
MAX_CHECKED_LIST_COUNT = 20_000
COMMAND_INTERVAL_SECONDS = 3.5


def measure_swaps(deployment: Deployment, sessions: Sessions, other: Release) -> dict[str, Any]:
    releases, rollout_log = [other, load_live_release(deployment.store)], save_releases(deployment.store, other)
    # `check_lists_after_swaps` compares the published lists with those of each release alone.
    (deployment.directory / "nextpick.toml").write_text("online_ranker = false")
    # With a short timeout, memory growth is due to the swaps and not to a growing number of sessions.
    worker = deployment.start_worker("--device", "cpu", "--session-timeout", "30s")
    resident_bytes, lead_seconds = [], WARM_UP_SECONDS + STEADY_SECONDS
    with ThreadPoolExecutor() as pool:
        duration_seconds = lead_seconds + SWAP_COUNT * SWAP_INTERVAL_SECONDS
        load = pool.submit(run_load, deployment, generate_traffic(sessions), EVENTS_PER_SECOND, duration_seconds)
        time.sleep(lead_seconds)
        start_time = time.monotonic()
        for index in range(SWAP_COUNT):
            promote_release(rollout_log, releases[index % 2].manifest.id, "swapped")
            time.sleep(start_time + (index + 1) * SWAP_INTERVAL_SECONDS - time.monotonic())
            resident_bytes.append(get_resident_bytes(worker))
        trace = load.result()
    steady_p99_ms = trace.get_latency_percentiles(start_time - STEADY_SECONDS, start_time).p99_ms
    middle = SWAP_COUNT // 2
    return {
        "swap_count": SWAP_COUNT,
        "event_count": len(trace.sent),
        "violations": trace.count_violations(),
        "steady_p99_ms": steady_p99_ms,
        "p99_increase_ms": trace.get_latency_percentiles(start_time).p99_ms - steady_p99_ms,
        "memory_growth": np.mean(resident_bytes[-4:]) / np.mean(resident_bytes[middle - 4 : middle]) - 1,
    } | check_lists_after_swaps(trace, releases)


def check_lists_after_swaps(trace: LoadTrace, releases: Iterable[Release]) -> dict[str, int]:
    """Compare each session's first list from a newly live release with scoring the whole session from scratch."""
    recommenders = {release.manifest.id: Recommender(release, Settings(device="cpu")) for release in releases}
    session_items, last_release_ids, checked_count, equal_count = defaultdict(list), {}, 0, 0
    for _, record in trace.received:
        (item_ids := session_items[record.session_id]).append(trace.sent[record.event_id].event["item_id"])
        is_after_swap = last_release_ids.get(record.session_id, record.release) != record.release
        if is_after_swap and checked_count < MAX_CHECKED_LIST_COUNT:
            checked_count += 1
            equal_count += recommenders[record.release].recommend(item_ids).items == msgspec.json.decode(record.items)
        last_release_ids[record.session_id] = record.release
    return {"checked_list_count": checked_count, "equal_list_count": equal_count}


def measure_promotions(deployment: Deployment, sessions: Sessions, other: Release) -> dict[str, Any]:
    """Return the longest time from starting a command to a list from its release on every partition of two workers."""
    original_id, other_id = load_live_release(deployment.store).manifest.id, other.manifest.id
    save_releases(deployment.store, other)
    for _ in range(2):
        deployment.start_worker("--device", "cpu")
    commands, finished = [], Event()
    with ThreadPoolExecutor() as pool:
        events = generate_traffic(sessions)
        load = pool.submit(
            run_load, deployment, events, EVENTS_PER_SECOND, 300, should_continue=lambda: not finished.is_set()
        )
        for arguments, expected_id in [(["promote", other_id], other_id), (["rollback"], original_id)] * 3:
            time.sleep(COMMAND_INTERVAL_SECONDS)
            commands.append((time.monotonic(), expected_id))
            deployment.run_command("releases", *arguments)
        time.sleep(COMMAND_INTERVAL_SECONDS)
        finished.set()
        arrival_times = defaultdict(list)
        for arrival_time, record in load.result().received:
            arrival_times[record.release, compute_partition(record.session_id, PARTITION_COUNT)].append(arrival_time)
    delays = (
        min(each for each in arrival_times[expected_id, partition] if each > start_time) - start_time
        for start_time, expected_id in commands
        for partition in range(PARTITION_COUNT)
    )
    return {"command_count": len(commands), "max_delay_seconds": max(delays)}


def measure_bad_canary(deployment: Deployment, sessions: Sessions) -> dict[str, Any]:
    """Run a canary whose item embeddings are shuffled, and count the events that it answers."""
    canary = load_live_release(deployment.store)
    canary.manifest.id = canary_id = generate_name()
    path = f"{canary.manifest.components[0].name}/{ITEM_EMBEDDINGS}"
    embeddings = canary.files.read_array(path).copy()
    np.random.default_rng(0).shuffle(embeddings[1:])
    canary.files.write_array(path, embeddings)
    save_releases(deployment.store, canary)
    deployment.start_worker("--device", "cpu")
    deployment.start_command("train", "--every", "1h", "--models", "next").wait_for_output("Skipped this round")
    deployment.run_command("releases", "canary", canary_id, "--percent", 50)
    trace = run_load(deployment, generate_traffic(sessions), EVENTS_PER_SECOND, 15)
    status = deployment.list_releases()[-1]
    event_count = sum(record.release == canary_id for _, record in trace.received)
    return {"state": status["state"], "reason": status["reason"], "event_count": event_count}


def main() -> None:
    arguments = create_parser(__doc__, ["promotions", "canary", "swaps"]).parse_args()
    dataset, results = get_dataset(arguments), create_result_writer("rollouts", arguments)
    store, other = dataset.ensure_trained_store(), load_live_release(dataset.ensure_trained_store("gru"))
    sessions = dataset.read_test_item_ids()
    sections = {
        "promotions": lambda deployment: measure_promotions(deployment, sessions, other),
        "canary": lambda deployment: measure_bad_canary(deployment, sessions),
        "swaps": lambda deployment: measure_swaps(deployment, sessions, other),
    }
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        for name in arguments.only:
            with Deployment(brokers, directory) as deployment:
                copytree(store, deployment.store)
                results.write_entry(name, sections[name](deployment))


if __name__ == "__main__":
    main()

"""The cost of training from scratch, of a warm start, of training beside the other models, and of a large import."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from benchmarks.datasets import SETTINGS, Dataset, create_temporary_directory, measure_command
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.evaluation.predictions import rank_with_release
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.releases.artifacts import load_release
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.processes import NEXTPICK_COMMAND, find_free_port, run_child_process

NEW_EVENT_FRACTION = 0.05
IMPORT_EVENT_COUNT = 10_000_000
CONTENTION_EVENT_COUNT = 40_000
LONG_SEQUENCE_DATASET = "ml-1m"


def get_round_flags() -> tuple[str, ...]:
    # No broker listens on that port, so a round reads only what was imported.
    return "--rollout", "direct", "--device", "cpu", "--brokers", f"127.0.0.1:{find_free_port()}"


def measure_warm_start(dataset: Dataset, directory: Path) -> dict[str, Any]:
    events = dataset.read_events("train").select("session_id", "item_id", "timestamp")
    cases = build_next_item_cases(dataset.read_sessions("test"))
    flags = "--models", "next", *get_round_flags()

    def import_and_train(new_events: pl.DataFrame, store: Path, is_warm_start: bool) -> dict[str, float]:
        new_events.write_parquet(path := directory / f"{new_events.height}.parquet")
        measure_command("import", path, "--store", store)
        result = measure_command("train", *flags, "--store", store)
        release = load_release(ObjectStore(str(store)), "next", result.output.strip())
        assert bool(release.manifest.parent_id) == is_warm_start
        metrics = summarize_ranks(rank_with_release(cases, release, SETTINGS))
        return result.resource_usage | {"recall": metrics["recall@20"], "mrr": metrics["mrr@20"]}

    old_event_count = round(events.height / (1 + NEW_EVENT_FRACTION))
    import_and_train(events[:old_event_count], directory / "warm", is_warm_start=False)
    return {
        "warm_start": import_and_train(events[old_event_count:], directory / "warm", is_warm_start=True),
        "from_scratch": import_and_train(events, directory / "scratch", is_warm_start=False),
    }


def measure_contention(dataset: Dataset, directory: Path) -> dict[str, dict[str, float]]:
    """Return the wall time of a round of `next`, alone and while all other models train, on one core and on all."""
    path, all_cores = directory / "contention.parquet", sorted(os.sched_getaffinity(0))
    dataset.read_events("train").select("session_id", "item_id").head(CONTENTION_EVENT_COUNT).write_parquet(path)
    measure_command("import", path, "--store", imported_store := directory / "contention")

    def time_round(models: str, cores: list[int]) -> float:
        store = imported_store.copy(directory / f"contention-{models}-{len(cores)}")
        affinity = "taskset", "--cpu-list", ",".join(map(str, cores))
        command = *affinity, *NEXTPICK_COMMAND, "train", "--models", models, "--store", store, *get_round_flags()
        with run_child_process(command, directory / "trainer.log") as trainer:
            trainer.wait_for_output("Training next on")
            start_time = time.monotonic()
            trainer.wait_for_output("of next is live", timeout_seconds=600)
            return time.monotonic() - start_time

    return {
        name: {"alone_seconds": time_round("next", cores), "contended_seconds": time_round("all", cores)}
        for name, cores in (("one_core", all_cores[:1]), ("all_cores", all_cores))
    }


def measure_import(directory: Path, event_count: int = IMPORT_EVENT_COUNT) -> dict[str, float]:
    """Import an unsorted CSV file of random events."""
    rng, path = np.random.default_rng(0), directory / "events.csv"
    id_counts = {"session_id": event_count // 5, "user_id": event_count // 20, "item_id": 1_000_000}
    events = pl.DataFrame({name: rng.integers(count, size=event_count) for name, count in id_counts.items()})
    timestamps = pl.Series(1_700_000_000 + rng.integers(10**7, size=event_count))
    events.with_columns(
        session_id=pl.format("5f0c1e2a-93b4-4c7d-8e6f-{}", "session_id"),
        timestamp=pl.from_epoch(timestamps).dt.strftime("%Y-%m-%dT%H:%M:%SZ"),
        event_type=pl.lit("view"),
        device=pl.lit("mobile"),
    ).write_csv(path)
    result = measure_command("import", path, "--store", directory / "imported")
    return {"event_count": event_count, "file_megabytes": path.stat().st_size / 1e6} | result.resource_usage


def main() -> None:
    arguments = create_parser(__doc__, ["gru", "next", "long", "warm", "contention", "import"]).parse_args()
    dataset, results = get_dataset(arguments), create_result_writer("training", arguments)
    for models in "gru", "next":
        if models in arguments.only:
            result, environment = dataset.read_training_record(models)
            results.write_entry(f"{models} time", {"cpu_seconds": result.cpu_seconds}, environment)
            results.write_entry(f"{models} memory", {"peak_megabytes": result.peak_megabytes}, environment)
    if "long" in arguments.only:
        result, environment = replace(dataset, name=LONG_SEQUENCE_DATASET).read_training_record()
        values = {"source_cpu_seconds": dataset.read_training_record().result.cpu_seconds}
        results.write_entry("long sequences", values | result.resource_usage, environment)
    with create_temporary_directory() as directory:
        if "warm" in arguments.only:
            results.write_entry("warm start", measure_warm_start(dataset, directory))
        if "contention" in arguments.only:
            results.write_entry("contention", measure_contention(dataset, directory))
        if "import" in arguments.only:
            results.write_entry("import", measure_import(directory))


if __name__ == "__main__":
    main()

"""Trains on CUDA, checks that CUDA serves the same lists as the CPU, and times both."""

import multiprocessing
import os
import sys
import time
from argparse import Namespace
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import islice
from math import nan
from typing import Any
from unittest.mock import patch

import msgspec
import numpy as np
import torch

from benchmarks.contenders import Contender
from benchmarks.datasets import (
    SETTINGS,
    Dataset,
    create_temporary_directory,
    ensure_million_item_dataset,
    load_live_release,
    train_in_process,
)
from benchmarks.gpu_search import K, compare_searches, measure_median_seconds
from benchmarks.model_scoring import load_split
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.result_files import Environment, detect_environment
from benchmarks.throughput import measure_throughputs, start_backlog_run
from nextpick.config.model_specs import MODEL_SPECS
from nextpick.data.sequences import sessionize
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.evaluation.predictions import encode_cases, rank_with_release
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.export.index_tuning import compute_overlap
from nextpick.serving.batches import FALLBACK_MODEL, RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.pipeline import RecommendationPipeline, build_pipeline
from nextpick.serving.retrieval.base import SearchBatch
from nextpick.serving.retrieval.embedding_retriever import FLOAT_SEARCH, select_search_plans
from nextpick.serving.runtime import CPU, Backend, select_backend
from nextpick.serving.serialization import serialize_lists
from nextpick.sessions.session import Interaction
from nextpick.training.job import InsufficientDataError
from tests.support.deployment import Deployment, run_kafka_broker
from tests.support.devices import DEVICE_ON_CPU
from tests.support.load import generate_traffic
from tests.support.model_releases import generate_dataset

MIN_OVERLAP = 0.999
CHECKED_EVENT_COUNT, TIMED_EVENT_COUNT, SCORED_EVENT_COUNT, BACKLOG_SIZE = 2000, 6000, 80_000, 200_000
BATCH_SIZES = 1, 32, 2048
SECONDS_PER_TIMING = 1
STREAM_BATCH_COUNT, NEW_SESSION_COUNT = 15, 100
SWAP_COUNT, MAX_SWAP_GROWTH_MEGABYTES = 12, 64
FULL_SECTIONS = "search", "large_search", "next", "swaps", "models", "million"
QUICK_SECTIONS = FULL_SECTIONS[:-1]


def select_device_backend(device: str) -> Backend:
    return DEVICE_ON_CPU if device == "cpu" else select_backend("cuda")


def time_pipeline(pipeline: RecommendationPipeline, item_ids: list[str], batch_size: int) -> float:
    """Return the median microseconds per query, for batches of new sessions that each take one step and one search."""
    durations = []
    for start in range(0, min(len(item_ids) - batch_size, 200 * batch_size), batch_size):
        queries = [
            RecommendationQuery([Interaction(each, "view", 0.0)]) for each in item_ids[start : start + batch_size]
        ]
        start_time = time.perf_counter()
        serialize_lists(pipeline.recommend_batch(queries, K))
        durations.append(time.perf_counter() - start_time)
        if sum(durations) > SECONDS_PER_TIMING:
            break
    return float(np.median(durations)) / batch_size * 1e6


def time_retrieval(release: LoadedRelease, queries: Sequence[RecommendationQuery]) -> tuple[np.ndarray, float]:
    """Return the lists of the `queries` that have a known item, and the median lists per second."""
    chunks = [batch.encoded for batch in encode_cases(release, queries, SETTINGS)]
    embeddings = np.vstack([chunk.components[0].embeddings for chunk in chunks])
    recent_items = np.vstack([chunk.components[0].session_items for chunk in chunks])
    batch = SearchBatch.from_embeddings(embeddings, recent_items).select_rows(np.flatnonzero(recent_items[:, 0]))
    search = partial(release.ensemble.components[0].retriever.retrieve_candidates, batch, K)
    return search().item_indices, len(batch) / measure_median_seconds(search)


def compare_in_process(dataset: Dataset, device: str) -> dict[str, Any]:
    """Time each search configuration, and compare its lists with fp32 brute force on the CPU."""
    release, test = load_live_release(dataset.ensure_trained_store(device=device)), dataset.read_sessions("test")
    ranks = rank_with_release(build_next_item_cases(test.head(SCORED_EVENT_COUNT)), release, SETTINGS)
    values = {"training": dataset.read_training_record(device=device).result.resource_usage | summarize_ranks(ranks)}
    queries = build_next_item_cases(test.head(TIMED_EVENT_COUNT)).queries
    [spec], item_ids, exact_lists = release.manifest.components, test["item_id"][:SCORED_EVENT_COUNT].to_list(), None
    backend = select_device_backend(device)
    configurations = {
        "cpu_fp32": (FLOAT_SEARCH, CPU),
        "cpu_default": (select_search_plans(spec, "none", False, CPU), CPU),
        "device": (select_search_plans(spec, "none", False, backend), backend),
    }
    for name, (plans, backend) in configurations.items():
        with patch("nextpick.serving.loaded_release.select_search_plans", return_value=plans):
            pipeline = build_pipeline(LoadedRelease(release, SETTINGS, backend), SETTINGS)
        lists, lists_per_second = time_retrieval(pipeline.release, queries)
        exact_lists = lists if exact_lists is None else exact_lists
        values[name] = {
            "overlap": compute_overlap(lists, exact_lists),
            "lists_per_second": round(lists_per_second),
            "microseconds_by_batch_size": {str(size): time_pipeline(pipeline, item_ids, size) for size in BATCH_SIZES},
        }
    return values


def compare_streams(dataset: Dataset, device: str) -> float:
    """Return the overlap with the CPU of lists whose hidden states last from one batch to the next."""
    stored, lists = load_live_release(dataset.ensure_trained_store(device=device)), []
    sessions = [[Interaction(item_id, "view", 0.0) for item_id in each] for each in dataset.read_test_item_ids()]
    for backend, select_plans in (select_device_backend(device), select_search_plans), (CPU, lambda *_: FLOAT_SEARCH):
        with patch("nextpick.serving.loaded_release.select_search_plans", select_plans):
            pipeline = build_pipeline(LoadedRelease(stored, SETTINGS, backend), SETTINGS)
        lists.append([pipeline.recommend_batch(each, K).model_item_indices for each in _iter_stream_batches(sessions)])
    return compute_overlap(*map(np.vstack, lists))


def _iter_stream_batches(sessions: Sequence[Sequence[Interaction]]) -> Iterator[list[RecommendationQuery]]:
    """Each batch starts NEW_SESSION_COUNT sessions, so that the table of states grows, and advances the others."""
    for batch_index in range(STREAM_BATCH_COUNT):
        yield [
            RecommendationQuery(session[: step + 1], None, (), session[step], index + 1, 0.0 if step else nan)
            for index, session in enumerate(sessions[: NEW_SESSION_COUNT * (batch_index + 1)])
            if (step := batch_index - index // NEW_SESSION_COUNT) < len(session)
        ]


def measure_swaps(dataset: Dataset, device: str) -> dict[str, Any]:
    """Return the device memory in use after each swap. A release serves batches of any size until the next is warm."""
    stored, rng = load_live_release(dataset.ensure_trained_store(device=device)), np.random.default_rng(0)
    queries, megabytes = build_next_item_cases(dataset.read_sessions("test").head(TIMED_EVENT_COUNT)).queries, []
    torch.cuda.empty_cache()
    for _ in range(SWAP_COUNT):
        release = LoadedRelease(stored, SETTINGS, select_device_backend(device))
        release.warm_up()
        pipeline = build_pipeline(release, SETTINGS)
        for size in len(queries), *rng.integers(1, len(queries), 3):
            pipeline.recommend_batch(queries[:size], K)
        free_bytes, total_bytes = torch.cuda.mem_get_info() if device == "cuda" else (0, 0)
        megabytes.append((total_bytes - free_bytes) >> 20)
    return {"megabytes": megabytes, "growth_megabytes": max(megabytes[2:]) - max(megabytes[:2])}


def compare_workers(dataset: Dataset, device: str) -> dict[str, Any]:
    """Compare a worker's exact lists on `device` with those on the CPU, and then their default throughputs."""
    store, sessions, recommended = dataset.ensure_trained_store(device=device), dataset.read_test_item_ids(), {}
    devices = list(dict.fromkeys(["cpu", device]))
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers, ExitStack() as stack:
        for each in devices:
            with Deployment(brokers, directory, store) as deployment:
                (deployment.directory / "nextpick.toml").write_text("online_ranker = false")  # it is not reproducible
                deployment.start_worker("--device", each, "--search", "exact")
                deployment.send_events(islice(generate_traffic(sessions, 200), CHECKED_EVENT_COUNT))
                records = deployment.read_recommendations(deployment.create_consumer(), CHECKED_EVENT_COUNT)
            # Trending items depend on how the events were batched.
            records = [record for record in records if record["model"] != FALLBACK_MODEL]
            recommended[each] = {(record["event_id"], item_id) for record in records for item_id in record["items"]}
        runs = [
            start_backlog_run(
                stack.enter_context(Deployment(brokers, directory, store)), Contender(BACKLOG_SIZE, each), sessions
            )
            for each in devices
        ]
        rates = dict(zip(devices, measure_throughputs(runs), strict=True))
    overlap = len(recommended[device] & recommended["cpu"]) / len(recommended["cpu"])
    return {"overlap": overlap, "events_per_cpu_second": rates}


def compare_models(dataset: Dataset | None, models: Sequence[str], device: str) -> dict[str, list[float]]:
    """Run `compare_model` for each of `models`, in parallel."""
    with ProcessPoolExecutor(os.process_cpu_count(), multiprocessing.get_context("spawn")) as pool:
        overlaps = zip(models, pool.map(partial(compare_model, dataset, device=device), models), strict=True)
        return {model: pair for model, pair in overlaps if pair}


def compare_model(dataset: Dataset | None, model: str, device: str) -> list[float]:
    """Train `model` on `device`. Return its overlap with the CPU: on all items, and with two in three withdrawn.

    With no `dataset`, it uses a small synthetic one that every model can train on.
    """
    torch.set_num_threads(1)
    if dataset:
        split, side_features = load_split(dataset, "next")
        train, test = split.train, split.test
    else:
        events, side_features = generate_dataset()
        train = test = sessionize(events, SETTINGS.session_timeout)
    try:
        release = train_in_process(train, [model], msgspec.structs.replace(SETTINGS, device=device), side_features)
    except InsufficientDataError as error:
        print(error, file=sys.stderr)
        return []
    queries, backends = (
        build_next_item_cases(test.head(CHECKED_EVENT_COUNT)).queries,
        (select_device_backend(device), CPU),
    )
    pipelines = [build_pipeline(LoadedRelease(release, SETTINGS, backend), SETTINGS) for backend in backends]
    unfiltered_overlap = _compare_lists(pipelines, queries)
    for pipeline in pipelines:
        for item_id in np.delete(pipeline.release.item_ids.ids, np.s_[::3]):
            pipeline.catalogue.topic.withdraw_item(item_id)
    return [unfiltered_overlap, _compare_lists(pipelines, queries)]


def _compare_lists(pipelines: Sequence[RecommendationPipeline], queries: Sequence[RecommendationQuery]) -> float:
    return compute_overlap(*(pipeline.recommend_batch(queries, K).model_item_indices for pipeline in pipelines))


def run_section(section: str, arguments: Namespace) -> tuple[dict[str, Any], list[float]]:
    """Return the values of `section`, and those of its overlaps that must reach MIN_OVERLAP."""
    source, device = get_dataset(arguments), arguments.device
    if section in {"search", "large_search"}:
        item_count, query_count = (arguments.items, 8192) if section == "search" else (arguments.large_items, 256)
        values = compare_searches(item_count, query_count, select_device_backend(device), section == "search")
        return values, [values["nextpick"]["overlap"]]
    if section == "swaps":
        return measure_swaps(source, device), []
    if section == "models":
        dataset = None if arguments.quick else replace(source, name=arguments.models_log)
        values = compare_models(dataset, arguments.models, device)
        return values, [overlap for pair in values.values() for overlap in pair]
    dataset = ensure_million_item_dataset(source) if section == "million" else source
    values = compare_in_process(dataset, device) | {"stream_overlap": compare_streams(dataset, device)}
    overlaps = [values["device"]["overlap"], values["stream_overlap"]]
    if not arguments.quick:
        values["worker"] = compare_workers(dataset, device)
        overlaps.append(values["worker"]["overlap"])
    return values, overlaps


def describe_environment(device: str) -> Environment:
    environment = detect_environment()
    if device == "cuda":
        environment.hardware = f"{torch.cuda.get_device_name()} and {environment.hardware}"
        environment.versions |= {"CUDA": torch.version.cuda, "cuDNN": str(torch.backends.cudnn.version())}
    return environment


def main() -> None:
    parser = create_parser(__doc__, FULL_SECTIONS)
    parser.add_argument("--quick", action="store_true", help="omit Kafka and `million`; train `models` on a tiny log")
    parser.add_argument("--items", type=int, default=1_000_000, help="for the section `search`")
    parser.add_argument("--large-items", type=int, default=15_000_000, help="for the section `large_search`")
    parser.add_argument("--models", nargs="+", choices=MODEL_SPECS, default=list(MODEL_SPECS))
    parser.add_argument("--models-log", default="ml-100k", help="the dataset for the section `models`")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu runs the same graphs on the CPU")
    arguments = parser.parse_args()
    select_backend(device := arguments.device)  # to fail before anything is trained
    results, environment = create_result_writer("gpu", arguments, device == "cuda"), describe_environment(device)
    failures = []
    for section in (each for each in arguments.only if each in QUICK_SECTIONS or not arguments.quick):
        values, overlaps = run_section(section, arguments)
        results.write_entry(section, values, environment)
        if min(overlaps, default=1) < MIN_OVERLAP:
            failures.append(f"{section}: lists overlap by {min(overlaps):.4f}; expected at least {MIN_OVERLAP}.")
        if (growth := values.get("growth_megabytes", 0)) > MAX_SWAP_GROWTH_MEGABYTES:
            failures.append(f"{section}: memory grew by {growth} MB; expected at most {MAX_SWAP_GROWTH_MEGABYTES}.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()

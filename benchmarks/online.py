"""Learning from the stream: the accuracy of the lists that workers publish, and its cost in CPU time and memory."""

import multiprocessing
import time
from argparse import Namespace
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.contenders import Contender
from benchmarks.datasets import Dataset, create_temporary_directory
from benchmarks.options import create_parser, create_result_writer
from benchmarks.stream_replay import PacedReplay, StreamLog
from benchmarks.throughput import measure_throughputs, start_suspended_service
from nextpick.config.settings import Settings
from nextpick.evaluation.stream import HOUR_SECONDS
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.online.observations import CONTEXT_LENGTH, MAX_VISITOR_TAG, Observation
from nextpick.utils.arrays import Ints
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import Deployment, run_kafka_broker, wait_until

NEWS_HOUR_COUNT, SHOP_HOUR_COUNT = 4, 25  # the latter is the whole test log
WORKER_COUNT = 4
EVENTS_PER_SECOND = 700  # four hours of globo then take 80 seconds
RESTART_WINDOW_SECONDS = 600  # of event time
BACKLOG_SIZE = 200_000
CATALOGUE_SIZE, MEMORY_EVENT_COUNT, MEMORY_SAMPLE_COUNT = 1_000_000, 3_000_000, 6
MEMORY_BATCH_SIZE = 1000  # events, which take one second of event time


class StreamBenchmark:
    """One dataset's test log, replayed to new workers that serve a release of its training log."""

    def __init__(self, brokers: str, directory: Path, dataset: Dataset, exclude: str, hour_count: float) -> None:
        self._brokers, self._directory, self._dataset, self._exclude = brokers, directory, dataset, exclude
        self._hour_count = hour_count

    @cached_property
    def log(self) -> StreamLog:
        return StreamLog(self._dataset, Settings(exclude=self._exclude), self._hour_count)

    @cached_property
    def undisturbed_lists(self) -> Ints:
        return self.replay_log()

    def measure_accuracy(self) -> dict[str, Any]:
        return {
            "ranker": self.log.summarize_lists(self.undisturbed_lists),
            "release_alone": self.log.summarize_lists(self.replay_log(has_ranker=False)),
            "counting": self.log.summarize_lists(self.log.predict_with_counting()),
        }

    def measure_workers(self) -> dict[str, Any]:
        lists = {"one": self.undisturbed_lists, "several": self.replay_log(worker_count=WORKER_COUNT)}
        return {"worker_count": WORKER_COUNT} | {name: self.log.summarize_lists(each) for name, each in lists.items()}

    def measure_restart(self) -> dict[str, Any]:
        """Kill the worker halfway through the log, and score the lists of its successor."""
        kill_time = self.log.start_time + self._hour_count * HOUR_SECONDS / 2
        with self._open_deployment() as deployment:
            [worker] = self._start_workers(deployment, 1)
            replay = PacedReplay(deployment, self.log, EVENTS_PER_SECOND)
            replay.send_events(end_time=kill_time)
            worker.process.kill()
            start_time = time.monotonic()
            self._start_workers(deployment, 1)
            ready_seconds = time.monotonic() - start_time
            replay.send_events(kill_time, kill_time + RESTART_WINDOW_SECONDS)
        lists = {"undisturbed": self.undisturbed_lists, "restarted": replay.lists}
        summaries = {
            name: self.log.summarize_interval(each, kill_time, RESTART_WINDOW_SECONDS) for name, each in lists.items()
        }
        return summaries | {"ready_seconds": ready_seconds}

    def measure_throughput(self, backlog_size: int) -> dict[str, float]:
        with ExitStack() as stack:
            runs = {}
            for name, has_ranker in ("ranker", True), ("release_alone", False):
                deployment = stack.enter_context(self._open_deployment(has_ranker))
                deployment.run_command("topics")
                deployment.send_events(islice(self._repeat_events(), backlog_size))
                runs[name] = start_suspended_service(deployment, Contender(backlog_size))
            return dict(zip(runs, measure_throughputs(list(runs.values())), strict=True))

    def _repeat_events(self) -> Iterator[dict[str, Any]]:
        """Yield the log again and again, each time later and with new visitors."""
        for index in count():
            for event in self.log.iter_events():
                timestamp = event["timestamp"] + index * self._hour_count * HOUR_SECONDS
                visitor_ids = {name: f"{index}-{event[name]}" for name in ("session_id", "user_id") if event[name]}
                yield event | visitor_ids | {"timestamp": timestamp}

    def replay_log(self, worker_count: int = 1, has_ranker: bool = True) -> Ints:
        with self._open_deployment(has_ranker) as deployment:
            self._start_workers(deployment, worker_count)
            replay = PacedReplay(deployment, self.log, EVENTS_PER_SECOND if has_ranker else np.inf)
            replay.send_events()
            return replay.lists

    @contextmanager
    def _open_deployment(self, has_ranker: bool = True) -> Iterator[Deployment]:
        with Deployment(self._brokers, self._directory, self._dataset.ensure_trained_store()) as deployment:
            settings = f'exclude = "{self._exclude}"\nonline_ranker = {str(has_ranker).lower()}\n'
            (deployment.directory / "nextpick.toml").write_text(settings)
            yield deployment

    def _start_workers(self, deployment: Deployment, worker_count: int) -> list[ChildProcess]:
        """Return the workers once each of them serves some partitions."""
        workers = [deployment.start_worker("--device", "cpu", wait=False) for _ in range(worker_count)]
        for worker in workers:
            worker.wait_for_output("Worker ready")
        wait_until(lambda: all(_has_partitions(worker) for worker in workers), 120, 0.5)
        return workers


def _has_partitions(worker: ChildProcess) -> bool:
    return not worker.read_output().rpartition("Serving partitions ")[2].startswith("[]")


def measure_memory(event_count: int) -> dict[str, Any]:
    """Count sessions of uniformly random items, which fill every table, and sample the growth of this process."""
    rng, process, item_ids = np.random.default_rng(0), psutil.Process(), [f"item-{n}" for n in range(CATALOGUE_SIZE)]
    is_seen, samples = np.full(CATALOGUE_SIZE, False), []
    initial_bytes, counts, batch_count = process.memory_info().rss, OnlineCounts(), event_count // MEMORY_BATCH_SIZE
    for batch_index in range(1, batch_count + 1):
        paths = rng.integers(CATALOGUE_SIZE, size=(MEMORY_BATCH_SIZE, 1 + CONTEXT_LENGTH))
        tags = rng.integers(1, MAX_VISITOR_TAG, MEMORY_BATCH_SIZE).tolist()
        is_seen[paths] = True
        # Copies, because a worker decodes each id anew, and the counts must pay for those that they keep.
        copies = ([item_ids[item].upper() for item in path] for path in paths.tolist())
        counts.add_observations([Observation(batch_index, *pair) for pair in zip(copies, tags, strict=True)])
        if batch_index % (batch_count // MEMORY_SAMPLE_COUNT) == 0:
            megabytes = (process.memory_info().rss - initial_bytes) / 1e6
            added_count = batch_index * MEMORY_BATCH_SIZE
            samples.append({"event_count": added_count, "item_count": is_seen.sum(), "megabytes": megabytes})
    return {"samples": samples}


def measure_memory_in_new_process(event_count: int) -> dict[str, Any]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_memory, event_count).result()


def parse_arguments() -> Namespace:
    parser = create_parser(__doc__, ["globo", "workers", "restart", "yoochoose-100k", "throughput", "memory"])
    parser.add_argument("--scale", type=float, default=1, help="the fraction of each log and backlog to use")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    results, scale = create_result_writer("online", arguments, arguments.scale == 1), arguments.scale
    news_dataset, shop_dataset = (
        Dataset(arguments.data.absolute(), name, arguments.keep.absolute()) for name in ("globo", "yoochoose-100k")
    )
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        news = StreamBenchmark(brokers, directory, news_dataset, "seen", NEWS_HOUR_COUNT * scale)
        shop = StreamBenchmark(brokers, directory, shop_dataset, Settings().exclude, SHOP_HOUR_COUNT * scale)
        sections = {
            "globo": news.measure_accuracy,
            "workers": news.measure_workers,
            "restart": news.measure_restart,
            "yoochoose-100k": lambda: {name: each["all"] for name, each in shop.measure_accuracy().items()},
            "throughput": lambda: news.measure_throughput(round(BACKLOG_SIZE * scale)),
            "memory": lambda: measure_memory_in_new_process(round(MEMORY_EVENT_COUNT * scale)),
        }
        for name in arguments.only:
            results.write_entry(name, sections[name]())


if __name__ == "__main__":
    main()

"""Kafka-to-Kafka serving beside the baselines: throughput, latency, start-up time and memory."""

import os
import sys
import time
import uuid
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.baselines.model import BaselineModel
from benchmarks.contenders import (
    FEEDBACK_CONTENDERS,
    LATENCY_CONTENDERS,
    THROUGHPUT_CONTENDERS,
    Contender,
)
from benchmarks.datasets import Dataset, create_temporary_directory
from benchmarks.latency import LatencyResult, measure_latency
from benchmarks.memory import get_resident_bytes
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.throughput import measure_throughputs, start_backlog_run
from nextpick.sessions.session import MAX_SESSION_EVENTS
from nextpick.utils.progress import print_table
from tests.support.deployment import Deployment, read_metric, run_kafka_broker, wait_until
from tests.support.load import Sessions

OTHER_CHECKOUT = "baseline"  # the name of the contender that --baseline-source adds
THROUGHPUT_REFERENCES = "tuned", "idiomatic", "indexed"
FOOTPRINT_SESSION_COUNT, EVENTS_PER_SESSION = 60_000, 5

type Contenders = Mapping[str, Contender]


@dataclass(frozen=True)
class ServingBenchmark:
    dataset: Dataset
    sessions: Sessions
    brokers: str
    directory: Path
    round_count: int

    def measure_throughput(self, contenders: Contenders) -> dict[str, np.ndarray]:
        """Return each contender's events per CPU second, by round."""
        return self._repeat_rounds(contenders, self._drain_backlogs)

    def measure_latency(
        self, contenders: Contenders, events_per_second: int, busy_process_count: int = 0
    ) -> dict[str, LatencyResult]:
        """Return each contender's median over the rounds."""

        def run_contender(contender: Contender) -> LatencyResult:
            with self._create_deployment() as deployment:
                return measure_latency(deployment, contender, self.sessions, events_per_second, busy_process_count)

        rounds = self._repeat_rounds(contenders, lambda each: list(map(run_contender, each.values())))
        return {name: LatencyResult(*np.median(each, axis=0).tolist()) for name, each in rounds.items()}

    def measure_footprint(self, session_count: int = FOOTPRINT_SESSION_COUNT) -> dict[str, Any]:
        """Measure start-up, and the memory that a second `session_count` sessions add to a worker."""
        item_ids, event_count = [item for each in self.sessions for item in each], EVENTS_PER_SESSION * session_count
        with self._create_deployment() as deployment:
            deployment.run_command("topics")
            start_time = time.monotonic()
            worker = deployment.start_worker("--device", "cpu")
            startup_seconds = time.monotonic() - start_time
            loads_torch = any("libtorch" in region.path for region in psutil.Process(worker.process.pid).memory_maps())
            resident_bytes = []
            for total in event_count, 2 * event_count:
                session_ids = [str(uuid.uuid4()) for _ in range(session_count)]
                deployment.send_events(
                    {
                        "session_id": session_ids[index // EVENTS_PER_SESSION],
                        "item_id": item_ids[index % len(item_ids)],
                        "event_id": str(uuid.uuid4()),
                    }
                    for index in range(event_count)
                )
                wait_until(lambda total=total: read_metric(worker, "answered_total") == total, 300, 0.5)
                time.sleep(2)
                resident_bytes.append(get_resident_bytes(worker))
            # The hidden state, then the int32 indices of the session's items and of its last list.
            cache_bytes = BaselineModel(deployment.store).initial_state.nbytes + 4 * (MAX_SESSION_EVENTS + 20)
        return {
            "startup_seconds": startup_seconds,
            "loads_torch": loads_torch,
            "session_bytes": round((resident_bytes[1] - resident_bytes[0]) / session_count - cache_bytes),
            "cache_bytes": cache_bytes,
        }

    def _create_deployment(self) -> Deployment:
        return Deployment(self.brokers, self.directory, self.dataset.ensure_trained_store())

    def _repeat_rounds(
        self, contenders: Contenders, run_round: Callable[[Contenders], Sequence[Any]]
    ) -> dict[str, np.ndarray]:
        rounds = []
        for _ in range(self.round_count):
            rounds.append(run_round(contenders))
            print(dict(zip(contenders, np.round(rounds[-1], 1).tolist(), strict=True)), file=sys.stderr)
        return dict(zip(contenders, np.swapaxes(rounds, 0, 1), strict=True))

    def _drain_backlogs(self, contenders: Contenders) -> list[float]:
        needs_gru = any(contender.module for contender in contenders.values())
        gru_store = self.dataset.ensure_trained_store("gru") if needs_gru else None
        with ExitStack() as stack:
            runs = [
                start_backlog_run(stack.enter_context(self._create_deployment()), contender, self.sessions, gru_store)
                for contender in contenders.values()
            ]
            return measure_throughputs(runs)


def summarize_throughput(rates: Mapping[str, np.ndarray], references: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the medians over the rounds. A ratio is taken within each round first."""
    return {
        name: {
            "events_per_cpu_second": round(np.median(each)),
            "ratios": {other: np.median(each / rates[other]) for other in references if other in rates},
        }
        for name, each in rates.items()
    }


def print_throughput(rates: Mapping[str, np.ndarray]) -> None:
    summaries = summarize_throughput(rates, [*THROUGHPUT_REFERENCES, OTHER_CHECKOUT, "nextpick", "views"])
    print_table(
        [
            {"contender": name, "events per CPU second": summary["events_per_cpu_second"]}
            | {f"× {other}": f"{ratio:.3f}" for other, ratio in summary["ratios"].items()}
            for name, summary in summaries.items()
        ]
    )


def select_contenders(standard: Contenders, arguments: Namespace) -> Contenders:
    selected = {name: each for name, each in standard.items() if name in (arguments.contenders or standard)}
    if arguments.baseline_source:
        selected[OTHER_CHECKOUT] = Contender(source_directory=arguments.baseline_source.absolute())
    return selected


def parse_arguments() -> Namespace:
    parser = create_parser(__doc__, ["throughput", "latency", "footprint", "purchases"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rate", type=int, default=5000, help="events a second, for latency")
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=THROUGHPUT_CONTENDERS | LATENCY_CONTENDERS,
        help="run only these for throughput and latency; a section that lacks any of its own is only printed",
    )
    parser.add_argument(
        "--baseline-source",
        type=Path,
        metavar="DIR",
        help=f"the src directory of another checkout, to run as the contender `{OTHER_CHECKOUT}`; it is only printed",
    )
    arguments = parser.parse_args()
    # Otherwise Python would silently import the installed package.
    if arguments.baseline_source and not (arguments.baseline_source / "nextpick" / "__init__.py").exists():
        parser.error(f"--baseline-source {arguments.baseline_source} has no package nextpick. Name the src directory.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    dataset, results = get_dataset(arguments), create_result_writer("serving", arguments)
    dataset.ensure_trained_store()
    rounds = {"round_count": arguments.rounds}
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        # The test sessions alone would repeat in a backlog, and the online ranker would then memorise them.
        sessions = dataset.read_test_item_ids() + dataset.read_item_ids("train")[::-1]
        benchmark = ServingBenchmark(dataset, sessions, brokers, directory, arguments.rounds)
        if "throughput" in arguments.only and (contenders := select_contenders(THROUGHPUT_CONTENDERS, arguments)):
            print_throughput(rates := benchmark.measure_throughput(contenders))
            rates.pop(OTHER_CHECKOUT, None)
            if rates.keys() == THROUGHPUT_CONTENDERS.keys():
                summaries = summarize_throughput(rates, THROUGHPUT_REFERENCES)
                results.write_entry("throughput", rounds | {"contenders": summaries})
        if "purchases" in arguments.only:
            print_throughput(benchmark.measure_throughput(FEEDBACK_CONTENDERS))
        if "latency" in arguments.only and (contenders := select_contenders(LATENCY_CONTENDERS, arguments)):
            replace(benchmark, round_count=1).measure_latency(contenders, arguments.rate)  # warms up Kafka's JVM
            for entry, busy_process_count in ("latency", 0), ("busy latency", os.process_cpu_count()):
                measured = benchmark.measure_latency(contenders, arguments.rate, busy_process_count)
                latencies = {name: result._asdict() for name, result in measured.items()}
                print_table([{"contender": name} | result for name, result in latencies.items()])
                latencies.pop(OTHER_CHECKOUT, None)
                if latencies.keys() == LATENCY_CONTENDERS.keys():
                    results.write_entry(entry, rounds | {"events_per_second": arguments.rate, "contenders": latencies})
        if "footprint" in arguments.only:
            results.write_entry("footprint", benchmark.measure_footprint())


if __name__ == "__main__":
    main()

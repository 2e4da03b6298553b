"""Faults on real Kafka: what is lost or applied twice, how soon answers resume, and whether memory stays bounded."""

import shutil
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.datasets import create_temporary_directory, load_live_release
from benchmarks.faults import measurements
from benchmarks.options import create_parser, create_result_writer, get_dataset
from nextpick.storage.object_names import generate_name
from tests.support.deployment import Deployment
from tests.support.faults.harness import FaultHarness
from tests.support.faults.injectors import FAULT_WEIGHTS, add_or_remove_worker
from tests.support.kafka_cluster import KafkaCluster
from tests.support.load import Sessions
from tests.support.releases import save_releases

SECONDS_PER_FAULT = 6  # an estimate, which only spreads the events over the run
SAMPLE_INTERVAL = 50


@dataclass(frozen=True)
class FaultBenchmark:
    cluster: KafkaCluster
    directory: Path
    trained_store: Path
    sessions: Sessions
    scale: float
    seed: int

    def run_random_faults(self) -> dict[str, Any]:
        event_count, fault_count = self._scale_count(1_000_000), self._scale_count(100)
        with self._create_deployment() as deployment:
            duplicate = load_live_release(deployment.store)  # for the release swaps
            duplicate.manifest.id = generate_name()
            save_releases(deployment.store, duplicate)
            harness = FaultHarness(deployment, self.cluster, self.sessions, 0, self.seed, SAMPLE_INTERVAL)
            injectors = harness.rng.sample(list(FAULT_WEIGHTS), fault_count, counts=FAULT_WEIGHTS.values())
            start_time = time.monotonic()
            for index, inject_fault in enumerate(injectors):
                sent_count, remaining_seconds = len(harness.oracle), (fault_count - index) * SECONDS_PER_FAULT
                harness.events_per_second = max(50, (event_count - sent_count) / remaining_seconds)
                progress = f"{time.monotonic() - start_time:4.0f} s, {sent_count:7} events: {inject_fault.__name__}"
                print(progress, file=sys.stderr)
                inject_fault(harness)
                # Otherwise the next fault occurs while the workers are still recovering from this one.
                if harness.rng.random() < 0.4:
                    harness.wait_until_answered()
            while (remaining_count := event_count - len(harness.oracle)) > 0:
                harness.wait_until_answered(min(remaining_count, 20_000))
            return {"fault_count": fault_count, "seed": self.seed} | _finish_run(harness)

    def run_membership_churn(self) -> dict[str, Any]:
        runs = {}
        for name, kill_probability in ("graceful", 0), ("with kills", 0.6):
            with self._create_deployment() as deployment:
                harness = FaultHarness(deployment, self.cluster, self.sessions, 2000, self.seed, SAMPLE_INTERVAL)
                end_time, change_count = time.monotonic() + self._scale_count(120), 0
                while time.monotonic() < end_time:
                    add_or_remove_worker(harness, kill_probability)
                    change_count += 1
                runs[name] = {"change_count": change_count} | _finish_run(harness)
        return runs

    def measure_takeovers(self) -> dict[str, Any]:
        """Return the median seconds for each signal."""
        values: dict[str, Any] = {"run_count": self._scale_count(3)}
        for stop_signal in signal.SIGKILL, signal.SIGTERM:
            durations = []
            for _ in range(values["run_count"]):
                with self._create_deployment() as deployment:
                    durations.append(measurements.measure_takeover(deployment, self.sessions, stop_signal))
            print(f"{stop_signal.name}: {', '.join(f'{each:.1f}' for each in durations)} s", file=sys.stderr)
            values[f"{stop_signal.name.lower()}_seconds"] = median(durations)
        return values

    def measure_recovery(self) -> dict[str, Any]:
        with self._create_deployment() as deployment:
            return measurements.measure_recovery(deployment, self.sessions, self._scale_count(1_000_000))

    def measure_malformed_records(self) -> dict[str, Any]:
        with self._create_deployment() as deployment:
            return measurements.measure_malformed_records(deployment, self.sessions, self._scale_count(100_000))

    def measure_memory_growth(self) -> dict[str, Any]:
        with self._create_deployment() as deployment:
            return measurements.measure_memory_growth(deployment, self.sessions, self._scale_count(1200))

    def _scale_count(self, full_count: int) -> int:
        return max(1, round(full_count * self.scale))

    def _create_deployment(self) -> Deployment:
        deployment = Deployment(self.cluster.brokers, self.directory)
        shutil.copytree(self.trained_store, deployment.store)
        return deployment


SECTIONS = {
    "random": FaultBenchmark.run_random_faults,
    "churn": FaultBenchmark.run_membership_churn,
    "takeover": FaultBenchmark.measure_takeovers,
    "recovery": FaultBenchmark.measure_recovery,
    "malformed": FaultBenchmark.measure_malformed_records,
    "memory": FaultBenchmark.measure_memory_growth,
}


def _finish_run(harness: FaultHarness) -> dict[str, Any]:
    violations = harness.finish_and_count_violations()
    print(f"{dict(harness.oracle.statistics)}\nexits: {dict(Counter(harness.exit_messages))}", file=sys.stderr)
    return {"event_count": len(harness.oracle), "violations": violations}


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", action="extend", choices=SECTIONS, help="the sections to run")
    parser.add_argument("--scale", type=float, default=1, help="the fraction of each section's full size, up to 1")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    dataset, results = get_dataset(arguments), create_result_writer("faults", arguments, arguments.scale == 1)
    store, sessions, names = dataset.ensure_trained_store(), dataset.read_test_item_ids(), arguments.only or SECTIONS
    for node_count in 3, 1:  # only the random faults kill a broker
        if group := [name for name in names if (name == "random") == (node_count == 3)]:
            with create_temporary_directory() as directory, KafkaCluster(directory, node_count) as cluster:
                benchmark = FaultBenchmark(cluster, directory, store, sessions, arguments.scale, arguments.seed)
                for name in group:
                    results.write_entry(name, SECTIONS[name](benchmark))


if __name__ == "__main__":
    main()

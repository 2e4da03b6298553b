"""State on disk: the restart, memory and throughput of a worker with five million profiles and two million sessions."""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.contenders import Contender
from benchmarks.datasets import create_temporary_directory
from benchmarks.memory import get_peak_megabytes
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.throughput import USER_COUNT, BacklogRun, get_cpu_seconds, measure_throughputs, start_suspended_service
from nextpick.config.settings import Settings
from nextpick.sessions.session import Interaction
from nextpick.sessions.store import StoredSession, get_profile_key
from nextpick.streams.worker.changelog_records import encode_key, encode_session
from nextpick.streams.worker.partitioning import compute_partitions
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import Deployment, read_metric, run_kafka_broker, wait_until
from tests.support.load import Sessions, generate_traffic

PROFILE_COUNT, SESSION_COUNT = 5_000_000, 2_000_000
PROFILE_EVENT_COUNT, SESSION_EVENT_COUNT = 10, 5
BACKLOG_SIZE = 300_000  # events, for each worker of the throughput section
MEMORY_EVENT_COUNT = 600_000  # six times the default cache
CACHE_MISS_EVENT_COUNT = 50_000
RESTART_COUNT = 3
TIMEOUT_SECONDS = 1800
PREFIX = "state"
PREPARED_MARKER_FILE = "prepared"


@dataclass(frozen=True)
class StateBenchmark:
    prepared_directory: Path  # has the broker's data and a worker's files, of which each section uses a copy
    trained_store: Path
    sessions: Sessions
    scale: float

    def ensure_prepared_state(self) -> None:
        """Write the changelog and let a worker build its files, unless that is cached."""
        if (marker_path := self.prepared_directory / PREPARED_MARKER_FILE).exists():
            return
        shutil.rmtree(self.prepared_directory, ignore_errors=True)
        self.prepared_directory.mkdir(parents=True)
        with self._run_deployment(self.prepared_directory) as deployment:
            deployment.run_command("topics")
            deployment.configure_topic("sessions", {"min.cleanable.dirty.ratio": "1"})  # it has no duplicate keys
            self._write_changelog(deployment)
            self._start_worker(deployment).stop(timeout_seconds=60)
        marker_path.touch()

    def measure_restarts(self, deployment: Deployment) -> dict[str, float]:
        """Return the median seconds from process start to the first answer, which continues a stored session."""
        consumer, durations = deployment.create_consumer(), []
        for index in range(RESTART_COUNT + 1):  # the first run waits for the broker, which has just started
            deployment.send_events([self._create_event(index)])
            start_time = time.monotonic()
            worker = deployment.start_worker("--device", "cpu", wait=False)
            [record] = deployment.read_recommendations(consumer, 1)
            durations.append(time.monotonic() - start_time)
            assert record["session_length"] == SESSION_EVENT_COUNT + 1
            assert read_metric(worker, "profiles") == self._scale_count(PROFILE_COUNT)
            worker.stop(timeout_seconds=60)
        event_count, worker = self._scale_count(CACHE_MISS_EVENT_COUNT), self._start_worker(deployment)
        start_cpu_seconds = get_cpu_seconds(worker)
        self._send_cache_misses(deployment, worker, event_count)
        cache_miss_rate = event_count / (get_cpu_seconds(worker) - start_cpu_seconds)
        return self._get_counts() | {"wall_seconds": median(durations[1:]), "cache_miss_rate": cache_miss_rate}

    def measure_memory(self, deployment: Deployment) -> dict[str, float]:
        event_count, worker = self._scale_count(MEMORY_EVENT_COUNT), self._start_worker(deployment)
        self._send_cache_misses(deployment, worker, event_count)
        assert read_metric(worker, "sessions") == self._scale_count(SESSION_COUNT)
        assert not any(each.path.endswith(".sst") for each in psutil.Process(worker.process.pid).memory_maps())
        disk_bytes = sum(path.stat().st_size for path in (self.prepared_directory / "state").rglob("*"))
        sizes = {"peak_megabytes": get_peak_megabytes(worker), "disk_megabytes": disk_bytes / 1e6}
        return self._get_counts() | {"event_count": event_count} | sizes

    def measure_throughput(self, deployment: Deployment) -> dict[str, float]:
        """Compare the worker with one that has no stored state and keeps everything in memory, on the same events."""
        contender, runs = Contender(self._scale_count(BACKLOG_SIZE)), list[BacklogRun]()
        with Deployment(deployment.brokers, deployment.directory, deployment.store) as in_memory:
            in_memory.process_options["env"]["NEXTPICK_STATE_DIRECTORY"] = ""
            in_memory.run_command("topics")
            for each in deployment, in_memory:
                each.send_events(islice(self._generate_active_traffic(), contender.backlog_size))
                runs.append(start_suspended_service(each, contender))
            disk_rate, memory_rate = measure_throughputs(runs)
        return self._get_counts() | {"disk_rate": disk_rate, "memory_rate": memory_rate}

    @contextmanager
    def run_copy(self) -> Iterator[Deployment]:
        with create_temporary_directory() as directory:
            shutil.copytree(self.prepared_directory, directory, dirs_exist_ok=True)
            with self._run_deployment(directory) as deployment:
                yield deployment

    @contextmanager
    def _run_deployment(self, directory: Path) -> Iterator[Deployment]:
        with (
            run_kafka_broker(directory) as brokers,
            create_temporary_directory() as working_directory,
            Deployment(brokers, working_directory) as deployment,
        ):
            shutil.copytree(self.trained_store, deployment.store)
            deployment.prefix = PREFIX
            deployment.process_options["env"] |= {
                "NEXTPICK_PREFIX": PREFIX,
                "NEXTPICK_STATE_DIRECTORY": str(directory / "state"),
                "NEXTPICK_SESSION_TIMEOUT": "90d",  # so that the prepared sessions are still open
            }
            yield deployment

    def _start_worker(self, deployment: Deployment) -> ChildProcess:
        (worker := deployment.start_worker("--device", "cpu", wait=False)).wait_for_output(
            "Worker ready", TIMEOUT_SECONDS
        )
        return worker

    def _send_cache_misses(self, deployment: Deployment, worker: ChildProcess, event_count: int) -> None:
        """Send each event to another stored session and profile, and wait until the worker has applied them all."""
        deployment.send_events(map(self._create_event, range(event_count)))
        wait_until(lambda: read_metric(worker, "answered_total") >= event_count, TIMEOUT_SECONDS, interval_seconds=1)
        wait_until(lambda: not read_metric(worker, "lag"), TIMEOUT_SECONDS, interval_seconds=1)

    def _write_changelog(self, deployment: Deployment) -> None:
        now, producer, partition_count = time.time(), deployment.create_producer(), Settings().partitions
        item_ids = [item_id for session in self.sessions for item_id in session]

        def produce_session(key: str, partition_key: str, index: int, event_count: int, user_id: str | None) -> None:
            session = StoredSession(user_id=user_id, last_applied_offsets=(1 << 60, index), last_stream_time=now)
            for step in range(event_count):
                item_id = item_ids[(index * event_count + step) % len(item_ids)]
                session.add_interaction(Interaction(item_id, "view", now - (index % 1000 + event_count - step) * 7.001))
            [partition] = compute_partitions([partition_key.encode()], partition_count)
            producer.produce(f"{PREFIX}.sessions", encode_session(session), encode_key((1, key)), partition)
            if index % 100_000 == 0:
                assert not producer.flush(120)

        for index in range(self._scale_count(PROFILE_COUNT)):
            user_id = _format_id(index, "user")
            produce_session(get_profile_key(user_id), user_id, index, PROFILE_EVENT_COUNT, None)
        for index in range(self._scale_count(SESSION_COUNT)):
            session_id = _format_id(index, "session")
            produce_session(session_id, session_id, index, SESSION_EVENT_COUNT, _format_id(index, "user"))
        assert not producer.flush(120)

    def _create_event(self, index: int) -> dict[str, Any]:
        item_id = self.sessions[index % len(self.sessions)][0]
        return {"session_id": _format_id(index, "session"), "user_id": _format_id(index, "user"), "item_id": item_id}

    def _generate_active_traffic(self) -> Iterator[dict[str, Any]]:
        """Yield new sessions, of which every third belongs to one of USER_COUNT users with a stored profile."""
        for event in generate_traffic(self.sessions):
            user_number, remainder = divmod(int(event["session_id"][1:]), 3)
            yield event if remainder else event | {"user_id": _format_id(user_number % USER_COUNT, "user")}

    def _get_counts(self) -> dict[str, float]:
        return {"profile_count": self._scale_count(PROFILE_COUNT), "session_count": self._scale_count(SESSION_COUNT)}

    def _scale_count(self, full_count: int) -> int:
        return round(full_count * self.scale)


SECTIONS = {
    "restart": StateBenchmark.measure_restarts,
    "throughput": StateBenchmark.measure_throughput,
    "memory": StateBenchmark.measure_memory,
}


def _format_id(index: int, id_type: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{id_type}{index}"))


def main() -> None:
    parser = create_parser(__doc__, SECTIONS)
    parser.add_argument("--scale", type=float, default=1, help="the fraction of the full size")
    arguments = parser.parse_args()
    dataset, results = get_dataset(arguments), create_result_writer("state", arguments, arguments.scale == 1)
    prepared_directory = dataset.cache_directory / "state" / f"{dataset.name}-{arguments.scale:g}"
    benchmark = StateBenchmark(
        prepared_directory, dataset.ensure_trained_store(), dataset.read_test_item_ids(), arguments.scale
    )
    benchmark.ensure_prepared_state()
    for name in arguments.only:
        with benchmark.run_copy() as deployment:
            results.write_entry(name, SECTIONS[name](benchmark, deployment))


if __name__ == "__main__":
    main()

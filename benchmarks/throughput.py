"""Services drain backlogs in short round-robin time slices, so that a host of varying speed affects all equally."""

import random
import signal
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.contenders import Contender
from benchmarks.datasets import generate_catalogue
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import Deployment, read_metric
from tests.support.load import Sessions, generate_traffic

USER_COUNT = 10_000  # for a full backlog, in which each user then has 40 events
TIME_SLICE_SECONDS = 0.5  # one slice for every service must take much less than the consumer group's timeout
MAX_SLICE_COUNT = 600
WARM_UP_FRACTION = 0.05  # of the backlog, which is not measured


class Progress(NamedTuple):
    answered_count: int
    cpu_seconds: float


class BacklogRun:
    """One service and its backlog. The service is suspended outside `run_time_slice`."""

    def __init__(self, deployment: Deployment, contender: Contender, service: ChildProcess) -> None:
        self.contender, self.service = contender, service
        self._partitions = []
        for topic in "recommendations", *(f"recommendations.{feed}" for feed in contender.extra_feeds):
            self._consumer = deployment.create_consumer(topic)
            self._partitions += self._consumer.assignment()
            self._consumer.unassign()
        self._samples: list[Progress] = []

    @property
    def is_finished(self) -> bool:
        """True one second after the last answer, so that the cost of the last checkpoint is included."""
        drained_slice_count = sum(sample.answered_count == self.contender.backlog_size for sample in self._samples)
        return drained_slice_count > 1 / TIME_SLICE_SECONDS

    @property
    def events_per_cpu_second(self) -> float:
        first, *_, last = self._samples
        return (last.answered_count - first.answered_count) / (last.cpu_seconds - first.cpu_seconds)

    def run_time_slice(self) -> None:
        self.service.process.send_signal(signal.SIGCONT)
        time.sleep(TIME_SLICE_SECONDS)
        self.service.check_alive()
        if self.contender.has_catalogue and self._samples:
            read_metric(self.service, "answered_total")  # to include the cost of a scrape
        self.service.process.send_signal(signal.SIGSTOP)
        record_count = sum(self._consumer.get_watermark_offsets(partition, 30)[1] for partition in self._partitions)
        answered_count = record_count // (1 + len(self.contender.extra_feeds))
        assert answered_count <= self.contender.backlog_size
        if answered_count >= self.contender.backlog_size * WARM_UP_FRACTION:
            self._samples.append(Progress(answered_count, get_cpu_seconds(self.service)))


def start_backlog_run(
    deployment: Deployment, contender: Contender, sessions: Sessions, gru_store: Path | None = None
) -> BacklogRun:
    """Write the contender's backlog to the events topic, then start its service and suspend it."""
    events: Iterator[dict[str, Any]] = islice(generate_traffic(sessions), contender.backlog_size)
    if contender.has_users:
        events = _add_event_types(add_user_ids(events, USER_COUNT), dict(contender.event_type_fractions))
    deployment.run_command("topics")
    if contender.has_catalogue:
        deployment.send_items(generate_catalogue(deployment.store, unavailable_fraction=0.05, new_fraction=0.01))
    if contender.partitioner:
        deployment.send_events(events, contender.partitioner)
    else:
        deployment.send_events(events, key=None)
    return start_suspended_service(deployment, contender, gru_store)


def start_suspended_service(deployment: Deployment, contender: Contender, gru_store: Path | None = None) -> BacklogRun:
    """Start the contender's service on a backlog that is already written, and suspend it."""
    service = contender.start_service(deployment, gru_store)
    service.process.send_signal(signal.SIGSTOP)
    deployment.callback(service.process.send_signal, signal.SIGCONT)
    return BacklogRun(deployment, contender, service)


def measure_throughputs(runs: Sequence[BacklogRun]) -> list[float]:
    """Drain every backlog, and return each service's events per CPU second."""
    for _ in range(MAX_SLICE_COUNT):
        if all(run.is_finished for run in runs):
            return [run.events_per_cpu_second for run in runs]
        for run in runs:
            if not run.is_finished:
                run.run_time_slice()
    raise TimeoutError(f"The backlogs were not drained in {MAX_SLICE_COUNT} time slices")


def add_user_ids(events: Iterable[dict[str, Any]], user_count: int) -> Iterator[dict[str, Any]]:
    return (event | {"user_id": int(event["session_id"][1:]) % user_count} for event in events)


def _add_event_types(events: Iterator[dict[str, Any]], fractions: dict[str, float]) -> Iterator[dict[str, Any]]:
    """Give each event a random type. The fraction that `fractions` leaves over is views."""
    rng, names, weights = random.Random(0), ["view", *fractions], [1 - sum(fractions.values()), *fractions.values()]
    return (event | {"event_type": rng.choices(names, weights)[0]} for event in events)


def get_cpu_seconds(service: ChildProcess) -> float:
    times = psutil.Process(service.process.pid).cpu_times()
    return times.user + times.system

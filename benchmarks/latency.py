"""One service's latency under open-loop load, and how much of the time it ran or waited for a core."""

import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.contenders import Contender
from tests.support.deployment import Deployment
from tests.support.load import Sessions, generate_traffic, run_load

DURATION_SECONDS, WARM_UP_SECONDS = 15, 5


class LatencyResult(NamedTuple):
    p50_ms: float
    p99_ms: float
    running_fraction: float
    runnable_fraction: float  # ready to run, while the host gave its cores to other processes


def measure_latency(
    deployment: Deployment, contender: Contender, sessions: Sessions, events_per_second: int, busy_process_count: int
) -> LatencyResult:
    """`busy_process_count` processes compete for the cores during the load, to imitate an overloaded host."""
    deployment.run_command("topics")
    service = contender.start_service(deployment)
    service.wait_for_output("Worker ready")
    for _ in range(busy_process_count):
        deployment.start_process([sys.executable, "-c", "while True: pass"], "busy")
    start_time, start_seconds = time.monotonic(), _read_scheduler_seconds(service.process.pid)
    trace = run_load(deployment, generate_traffic(sessions), events_per_second, DURATION_SECONDS)
    fractions = (_read_scheduler_seconds(service.process.pid) - start_seconds) / (time.monotonic() - start_time)
    assert not trace.count_violations()["unanswered"]
    return LatencyResult(*trace.get_latency_percentiles(start_time + WARM_UP_SECONDS), *fractions.tolist())


def _read_scheduler_seconds(process_id: int) -> np.ndarray:
    """Return the time that the process's main thread has spent running, and waiting in a run queue."""
    return np.array(Path(f"/proc/{process_id}/schedstat").read_text().split()[:2], float) / 1e9

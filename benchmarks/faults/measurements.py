"""The duration of a takeover and of a recovery, and the effect of malformed records and expiring sessions on memory."""

import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from itertools import cycle, islice

import numpy as np

from benchmarks.memory import get_peak_megabytes, get_resident_bytes
from benchmarks.throughput import get_cpu_seconds
from nextpick.sessions.session import Interaction
from nextpick.sessions.store import StoredSession
from nextpick.streams.kafka.topics import compute_partition
from nextpick.streams.worker.changelog import PartitionState
from tests.support.deployment import Deployment, read_metric, wait_until
from tests.support.load import Sessions, generate_traffic, run_load

PARTITION_COUNT = 4
MEMORY_LIMIT_BYTES = 1 << 30
MALFORMED_VALUES = (
    *(b"", b"\xff\xfe{", b'{"session_id": "s"}', b'{"item_id": "a"}', b"[1, 2", b"[" * 5000),
    b'{"session_id": "s", "item_id": "a", "timestamp": "noon"}',
    b'{"session_id": "%s", "item_id": "a"}' % (b"x" * 2000),
)
OVERSIZED_VALUE = b"x" * 900_000


def measure_takeover(deployment: Deployment, sessions: Sessions, stop_signal: signal.Signals) -> float:
    """Return the seconds from signalling one of two workers to answering the event that then waited longest."""
    workers = [deployment.start_worker("--device", "cpu") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        duration_seconds = 18 if stop_signal == signal.SIGKILL else 9
        load = pool.submit(run_load, deployment, generate_traffic(sessions), 1000, duration_seconds)
        wait_until(lambda: all(read_metric(each, "answered_total") > 1000 for each in workers), interval_seconds=0.2)
        signal_time = time.monotonic()
        workers[0].process.send_signal(stop_signal)
        trace = load.result()
    assert not any(trace.count_violations().values()), trace.count_violations()
    arrival_times = {record.event_id: arrival_time for arrival_time, record in reversed(trace.received)}
    latencies = {
        event_id: arrival_times[event_id] - due_time
        for event_id, (due_time, _) in trace.sent.items()
        if due_time > signal_time
    }
    return arrival_times[max(latencies, key=latencies.get)] - signal_time


def measure_recovery(deployment: Deployment, sessions: Sessions, session_count: int) -> dict[str, float]:
    """Measure the time from starting a worker to its first answer, which is for a recovered session."""
    deployment.run_command("topics", "--partitions", PARTITION_COUNT)
    _write_changelog(deployment, sessions, session_count)
    deployment.send_events([{"session_id": "session-0", "item_id": sessions[0][0]}])
    consumer, start_time = deployment.create_consumer(), time.monotonic()
    worker = deployment.start_worker("--device", "cpu", wait=False)
    [record] = deployment.read_recommendations(consumer, 1)
    wall_seconds = time.monotonic() - start_time
    assert (record["session_length"], read_metric(worker, "sessions")) == (len(sessions[0]) + 1, session_count)
    return {"session_count": session_count, "wall_seconds": wall_seconds, "cpu_seconds": get_cpu_seconds(worker)}


def measure_malformed_records(deployment: Deployment, sessions: Sessions, count: int) -> dict[str, int]:
    """Give a worker whose data segment is limited a backlog of `count` valid and `count` malformed records."""
    deployment.run_command("topics")
    producer = deployment.create_producer(**{"compression.type": "zstd"})
    for index, event in enumerate(islice(generate_traffic(sessions), count)):
        deployment.produce_event(producer, event)
        value = MALFORMED_VALUES[index % len(MALFORMED_VALUES)] if index % 1000 else OVERSIZED_VALUE
        producer.produce(f"{deployment.prefix}.events", value, str(index))
    assert not producer.flush(120)
    worker = deployment.start_worker("--device", "cpu", wait=False)
    resource.prlimit(worker.process.pid, resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    dead_letters = deployment.read_records(deployment.create_consumer("dead-letters"), count, 300)
    recommendations = deployment.read_recommendations(deployment.create_consumer(), count)
    worker.check_alive()
    return {
        "record_count": count,
        "dead_letter_count": len({message.key() for message in dead_letters}),
        "answered_count": len({record["event_id"] for record in recommendations}),
        "peak_megabytes": get_peak_megabytes(worker),
    }


def measure_memory_growth(deployment: Deployment, sessions: Sessions, duration_seconds: float) -> dict[str, float]:
    """Compare resident memory at the end with that at half time. Each is the mean over a twentieth of the run."""
    worker = deployment.start_worker("--device", "cpu", "--session-timeout", duration_seconds / 40)
    resident_bytes = []
    with ThreadPoolExecutor() as pool:
        load = pool.submit(run_load, deployment, generate_traffic(sessions, 100), 300, duration_seconds)
        for _ in range(100):
            time.sleep(duration_seconds / 100)
            resident_bytes.append(get_resident_bytes(worker))
        trace = load.result()
    assert not trace.count_violations()["unanswered"]
    half_time_bytes = np.mean(resident_bytes[45:50])
    return {
        "duration_seconds": duration_seconds,
        "session_count": len({record.session_id for _, record in trace.received}),
        "half_time_megabytes": half_time_bytes / 1e6,
        "memory_growth": np.mean(resident_bytes[95:]) / half_time_bytes - 1,
    }


def _write_changelog(deployment: Deployment, sessions: Sessions, session_count: int) -> None:
    now, producer, templates = time.time(), deployment.create_producer(), []
    for item_ids in sessions[:1000]:
        templates.append(template := StoredSession(last_applied_offsets=(1 << 60, 1 << 30)))
        for item_id in item_ids:
            template.add_interaction(Interaction(item_id, "view", now))
    states = [PartitionState() for _ in range(PARTITION_COUNT)]
    for index, template in enumerate(islice(cycle(templates), session_count)):
        state = states[compute_partition(key := f"session-{index}", PARTITION_COUNT)]
        state.sessions[key] = state.dirty_sessions[key] = copy(template)
    for partition, state in enumerate(states):
        state.begin_epoch([0], now)
        state.applied_offsets, state.stream_times, state.max_record_times = {0: 0}, {0: now}, {0: now}
        for key, value, _ in state.create_checkpoint(np.inf, np.inf):
            producer.produce(f"{deployment.prefix}.sessions", value, key, partition)
        assert not producer.flush(120)

"""The faults. Each returns with workers running or starting, and with events being sent."""

import re
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress

import confluent_kafka as kafka
import psutil
from confluent_kafka.admin import NewPartitions, NewTopic, TopicMetadata

from nextpick.releases.rollouts import RolloutLog
from nextpick.storage.erasures import ErasureLog
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import LIBRDKAFKA_PARTITIONER, read_metric
from tests.support.faults.harness import NO_LOGGING, READY, RECOVERING, SERVING, STARTED, FaultHarness
from tests.support.faults.oracle import SETTINGS
from tests.support.releases import promote_release

MAX_WORKER_COUNT = 3

_UPDATE_HISTORY_SCRIPT = """
import asyncio, sys
from nextpick.config.settings import Settings
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.ingest.history_sink import copy_to_history
asyncio.run(copy_to_history(History(ObjectStore(sys.argv[1])), Settings(brokers=sys.argv[2], prefix=sys.argv[3])))
"""


def kill_worker(harness: FaultHarness) -> None:
    harness.wait_random_interval(0, 1)
    harness.kill_worker(harness.rng.choice(harness.workers))
    harness.wait_for_output(harness.start_worker(), STARTED)


def kill_during_recovery(harness: FaultHarness) -> None:
    harness.wait_for_output(worker := harness.start_worker(), RECOVERING)
    harness.wait_random_interval(0, 0.03)
    harness.kill_worker(worker)


def kill_during_release_swap(harness: FaultHarness) -> None:
    rollout_log = RolloutLog(ObjectStore(harness.deployment.store), "next")
    state = rollout_log.read_state()
    promote_release(rollout_log, min(state.releases.keys() - {state.live}), "swapped")
    harness.wait_random_interval(0, 0.4)
    harness.kill_worker(harness.rng.choice(harness.workers))
    harness.start_worker()


def stop_during_startup(harness: FaultHarness) -> None:
    harness.wait_for_output(worker := harness.start_worker(), STARTED)
    harness.wait_random_interval(0, 0.6)
    harness.stop_worker(worker)


def stop_during_recovery(harness: FaultHarness) -> None:
    harness.wait_for_output(worker := harness.start_worker(), RECOVERING)
    harness.stop_worker(worker)


def add_or_remove_worker(harness: FaultHarness, kill_probability: float = 0) -> None:
    """Change the group's membership, without waiting for the rebalance to finish."""
    worker_count = len(harness.workers)
    if worker_count < 2 or (worker_count < MAX_WORKER_COUNT and harness.rng.random() < 0.5):
        harness.start_worker()
    elif harness.rng.random() < kill_probability:
        harness.kill_worker(harness.workers[0])
    else:
        harness.stop_worker(harness.workers[0])
    harness.wait_random_interval(1.5, 4)


def scale_workers(harness: FaultHarness) -> None:
    for count in 1, MAX_WORKER_COUNT, 1:
        harness.set_worker_count(count)
        harness.wait_until_answered()


def restart_workers_in_turn(harness: FaultHarness) -> None:
    harness.set_worker_count(2)
    for old_worker in list(harness.workers):
        harness.wait_for_output(harness.start_worker(), READY)
        harness.stop_worker(old_worker)


def suspend_worker(harness: FaultHarness) -> None:
    """Suspend a worker until another has written to its partitions. It resumes with an unprocessed fetch."""
    harness.set_worker_count(2)
    harness.wait_until_answered()
    worker = harness.rng.choice(harness.workers)
    worker.process.send_signal(signal.SIGSTOP)
    assignment_count = worker.read_output().count(SERVING)
    harness.wait_until_answered()
    harness.wait_random_interval(0.6, 1)
    worker.process.send_signal(signal.SIGCONT)
    harness.wait_for_output(worker, SERVING, assignment_count + 1)


def restart_broker(harness: FaultHarness) -> None:
    """Gracefully restart the node that is also the controller."""
    harness.cluster.nodes[0].process.terminate()
    _restart_node(harness, 0)


def kill_broker(harness: FaultHarness) -> None:
    """Kill one of three nodes. Events must be answered while it is down."""
    harness.cluster.nodes[node_id := harness.rng.choice([1, 2])].process.kill()
    harness.wait_until_answered()
    _restart_node(harness, node_id)


def reject_writes(harness: FaultHarness, topic: str = "") -> None:
    """Make the broker reject writes to `topic`, or to a random output topic, until a worker exits for that reason."""
    topic = topic or harness.rng.choice(["recommendations", "sessions", "forwarded"])
    harness.wait_until_ready()  # A worker that is starting would correct the topic's config.
    exit_count = len(harness.exit_messages)
    harness.deployment.configure_topic(topic, {"max.message.bytes": "70"})
    expected = f"Kafka refused a write to {harness.deployment.prefix}.{topic}: MessageSizeTooLarge"
    harness.wait_until(lambda: any(expected in message for message in harness.exit_messages[exit_count:]))
    harness.deployment.configure_topic(topic, {"max.message.bytes": "1048588"})


def abort_changelog_tail(harness: FaultHarness) -> None:
    """End each changelog partition with offsets that yield no record, as when compaction has removed them."""
    harness.set_worker_count(0)
    producer = _create_transactional_producer(harness)
    producer.begin_transaction()
    for partition in harness.list_partitions("sessions"):
        producer.produce(partition.topic, b"never", b"committed", partition.partition)
    producer.flush(60)
    producer.abort_transaction(60)
    harness.set_worker_count(1)


def expire_sessions(harness: FaultHarness) -> None:
    """Advance stream time past the timeout. Open sessions reuse their ids, some before eviction and some after."""
    harness.wait_until_answered()
    harness.oracle.stream_time_ms += round(1500 * SETTINGS.session_timeout)
    harness.wait_random_interval(1.5, 2)


def send_transactions(harness: FaultHarness) -> None:
    harness.is_sending = False
    harness.wait_until(lambda: not harness.producer.flush(0.1))
    producer = _create_transactional_producer(harness)
    for is_aborted in harness.rng.sample([True, True, False, False], 4):
        producer.begin_transaction()
        harness.send_events(100, producer, invisible=is_aborted)
        producer.flush(60)
        harness.wait_random_interval(0, 0.3)
        (producer.abort_transaction if is_aborted else producer.commit_transaction)(60)
    harness.is_sending = True


def delete_unread_events(harness: FaultHarness) -> None:
    """Delete events as retention would during an outage. The next worker must report exactly how many."""
    harness.drain_events()
    harness.update_history()
    harness.set_worker_count(0)
    harness.send_events(count := harness.rng.randint(1, 200), invisible=True)
    assert not harness.producer.flush(60)
    partitions = harness.list_partitions("events")
    ends = [kafka.TopicPartition(each.topic, each.partition, kafka.OFFSET_END) for each in partitions]
    for future in harness.admin.delete_records(ends).values():
        future.result(60)
    harness.deleted_event_count += count
    harness.is_sending = True
    harness.set_worker_count(1)
    harness.wait_until_answered()
    [worker] = harness.workers
    logged_count = sum(map(int, re.findall(r"Kafka deleted (\d+) records", worker.read_output())))
    assert logged_count == read_metric(worker, "lost_total") == count, worker.read_output()


def recreate_events_topic(harness: FaultHarness, suspended_count: int | None = None) -> None:
    """Recreate the topic with a random partition count.

    `suspended_count` workers, by default 0 or 1, resume only when the new topic has reached the old offsets.
    """
    harness.set_worker_count(len(harness.workers))  # a worker that is starting would create the topic itself
    harness.drain_events()
    harness.update_history()
    suspended_workers = harness.workers[: harness.rng.randrange(2) if suspended_count is None else suspended_count]
    for worker in suspended_workers:
        worker.process.send_signal(signal.SIGSTOP)
    topic = harness.events_topic
    harness.admin.delete_topics([topic])[topic].result(60)
    harness.wait_until(lambda: not harness.list_partitions("events"))
    partition_count = harness.rng.randint(2, 6)
    harness.admin.create_topics([NewTopic(topic, partition_count, len(harness.cluster.nodes))])[topic].result(60)
    _resume_sending(harness, partition_count)
    harness.send_events(2000 if suspended_workers else 200)
    harness.producer.flush(60)
    for worker in suspended_workers:
        worker.process.send_signal(signal.SIGCONT)


def add_partitions(harness: FaultHarness) -> None:
    harness.drain_events()  # keys move to other partitions, so Kafka itself keeps no order across the change
    topic, partition_count = harness.events_topic, len(harness.list_partitions("events")) + harness.rng.randint(1, 2)
    harness.admin.create_partitions([NewPartitions(topic, partition_count)])[topic].result(60)
    _resume_sending(harness, partition_count)


def fill_disk(harness: FaultHarness) -> None:
    """Update the history under a file size limit, which the writer cannot distinguish from a full disk."""
    harness.wait_until_answered()
    arguments = harness.deployment.store, harness.deployment.brokers, harness.deployment.prefix
    command = [sys.executable, "-B", "-c", _UPDATE_HISTORY_SCRIPT, *arguments]
    writer = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    resource.prlimit(writer.pid, resource.RLIMIT_FSIZE, (500, 500))
    harness.wait_until(lambda: writer.poll() is not None)
    _, errors = writer.communicate()
    assert re.search(r"StoreError: Cannot use \S+ in the store: .*File too large", errors), errors


def fill_state_disk(harness: FaultHarness) -> None:
    """Make a worker's writes fail. It must keep answering, and return to its disk once that has space."""
    worker = _select_partition_owner(harness)
    limits = resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    _trigger_state_write(harness)
    harness.wait_until(lambda: read_metric(worker, "state_failing_partitions"))
    harness.wait_until_answered()
    resource.prlimit(worker.process.pid, resource.RLIMIT_FSIZE, limits)
    harness.wait_until(lambda: not read_metric(worker, "state_failing_partitions"))


def kill_during_state_write(harness: FaultHarness) -> None:
    """Kill a worker at a moment at which it has a table file open for writing."""
    worker = _select_partition_owner(harness)
    process = psutil.Process(worker.process.pid)

    def is_writing() -> bool:
        return any(file.path.endswith(".sst") and file.mode != "r" for file in process.open_files())

    def suspend_during_write() -> bool:
        _trigger_state_write(harness)
        deadline = time.monotonic() + 3
        while time.monotonic() < deadline:
            if is_writing():
                process.suspend()
                if is_writing():
                    return True
                process.resume()
        return False

    harness.wait_until(suspend_during_write)
    harness.kill_worker(worker)
    harness.wait_for_output(harness.start_worker(), STARTED)


def corrupt_state_files(harness: FaultHarness) -> None:
    """Overwrite the first block of each table file under a running worker, which must rebuild and not exit."""
    worker = _select_partition_owner(harness)
    rebuild_count = worker.read_output().count("Corruption")

    def corrupt_files() -> bool:
        for path in harness.state_directory.glob("*/*/*.sst"):
            with suppress(FileNotFoundError), path.open("r+b") as file:
                file.write(harness.rng.randbytes(16))
        _trigger_state_write(harness)
        harness.wait_random_interval(1, 1)
        return worker.read_output().count("Corruption") > rebuild_count

    harness.wait_until(corrupt_files)
    harness.wait_until_answered()
    assert worker in harness.workers, worker.read_output()


def _select_partition_owner(harness: FaultHarness) -> ChildProcess:
    harness.wait_until_ready()
    harness.wait_until_answered()
    return max(harness.workers, key=lambda worker: read_metric(worker, "sessions"))


def _trigger_state_write(harness: FaultHarness) -> None:
    """Any erasure makes each worker flush its databases and rewrite their files."""
    ErasureLog(ObjectStore(harness.deployment.store)).add_erasure(["unknown-user"])


def _create_transactional_producer(harness: FaultHarness) -> kafka.Producer:
    config = {"transactional.id": harness.deployment.prefix} | NO_LOGGING
    producer = harness.deployment.create_producer(LIBRDKAFKA_PARTITIONER, **config)
    producer.init_transactions(120)
    return producer


def _resume_sending(harness: FaultHarness, partition_count: int) -> None:
    def has_current_metadata() -> bool:
        harness.recreate_producer()
        topics = harness.producer.list_topics(timeout=60).topics
        return len(topics.get(harness.events_topic, TopicMetadata()).partitions) == partition_count

    harness.wait_until(has_current_metadata)
    harness.is_sending = True


def _restart_node(harness: FaultHarness, node_id: int) -> None:
    def are_replicas_in_sync() -> bool:
        topics = harness.admin.list_topics(timeout=60).topics.values()
        return all(len(each.isrs) == len(each.replicas) for topic in topics for each in topic.partitions.values())

    harness.wait_until(lambda: harness.cluster.nodes[node_id].process.poll() is not None)
    harness.cluster.start_node(node_id)
    harness.wait_until(are_replicas_in_sync)


# How many of each fault a random run of 100 has.
FAULT_WEIGHTS: dict[Callable[[FaultHarness], None], int] = {
    kill_worker: 16,
    kill_during_state_write: 4,
    kill_during_recovery: 8,
    kill_during_release_swap: 10,
    stop_during_startup: 5,
    stop_during_recovery: 5,
    add_or_remove_worker: 12,
    scale_workers: 2,
    restart_workers_in_turn: 3,
    suspend_worker: 3,
    restart_broker: 2,
    kill_broker: 2,
    reject_writes: 4,
    abort_changelog_tail: 2,
    expire_sessions: 5,
    send_transactions: 5,
    delete_unread_events: 2,
    recreate_events_topic: 2,
    add_partitions: 2,
    fill_disk: 2,
    fill_state_disk: 2,
    corrupt_state_files: 2,
}

"""Every fault ends in recovery, checked against a sequential replay, or in an exit that names its cause."""

import signal
import socket
import sys
from functools import partial

import pytest
from confluent_kafka.admin import AdminClient, NewTopic

from nextpick.config.settings import Settings
from nextpick.streams.kafka.topics import ensure_topics
from tests.support.deployment import Deployment, wait_until
from tests.support.faults import injectors
from tests.support.faults.harness import FaultHarness
from tests.support.kafka_cluster import KafkaCluster
from tests.support.synthetic_events import ITEM_COUNT

SESSIONS = [[f"item-{(7 * length + n) % ITEM_COUNT}" for n in range(length)] for length in (2, 3, 5, 9, 55)]
SHIFTED_SESSIONS = [[f"item-{(first + 17 * n) % ITEM_COUNT}" for n in range(5)] for first in range(ITEM_COUNT)]
# SIGUSR1 shortens the stall timeout, so that no test depends on how soon anything happens.
PATCHED_WORKER = """
import functools, signal
from nextpick.cli import worker
from nextpick.cli.main import main
from nextpick.streams.faust import app
from nextpick.streams.faust.consumer import FetchConsumer
from nextpick.streams.worker import watchdog
worker.require_extras = lambda *extras: None  # `find_spec` fails for Faust once it is imported
signal.signal(signal.SIGUSR1, lambda *_: setattr(watchdog, "STALL_TIMEOUT_SECONDS", 1))
{}
main()
"""
SLOW_REJOIN_PATCH = """
import asyncio
from aiokafka.consumer.group_coordinator import GroupCoordinator
def add_delay(method):
    async def call_after_delay(*arguments):
        await asyncio.sleep(1.5)
        return await method(*arguments)
    return call_after_delay
GroupCoordinator.ensure_active_group = add_delay(GroupCoordinator.ensure_active_group)
FetchConsumer.perform_seek = add_delay(FetchConsumer.perform_seek)
"""


@pytest.fixture
def inject_faults(tmp_path, save_releases, ascending_release, descending_release):
    """Return a function that injects faults under load, asserts that no guarantee broke, and returns the harness."""

    def inject_faults(*faults, sessions=SESSIONS, has_ranker=False):
        with KafkaCluster(tmp_path, 1) as cluster, Deployment(cluster.brokers, tmp_path) as deployment:
            save_releases(deployment.store, ascending_release, descending_release)
            harness = FaultHarness(deployment, cluster, sessions, events_per_second=100, seed=0, has_ranker=has_ranker)
            for inject_fault in faults:
                inject_fault(harness)
            violations = harness.finish_and_count_violations()
        assert not any(violations.values()), violations
        assert harness.oracle.statistics["recommendations checked"]
        return harness

    return inject_faults


def start_patched_worker(deployment, patch_source=""):
    return deployment.start_process([sys.executable, "-c", PATCHED_WORKER.format(patch_source), "worker"], "worker")


def wait_for_exit_message(worker):
    assert worker.process.wait(120) == 1, worker.read_output()
    return worker.read_output().splitlines()[-1]


def test_events_are_applied_exactly_once_under_worker_and_topic_faults(inject_faults):
    harness = inject_faults(
        injectors.send_transactions,
        injectors.expire_sessions,
        injectors.fill_disk,
        injectors.fill_state_disk,
        injectors.corrupt_state_files,
        injectors.stop_during_startup,
        injectors.stop_during_recovery,
        injectors.scale_workers,
        injectors.add_partitions,
        injectors.suspend_worker,
        injectors.restart_workers_in_turn,
        injectors.delete_unread_events,
        partial(injectors.recreate_events_topic, suspended_count=0),
        partial(injectors.recreate_events_topic, suspended_count=1),
        injectors.abort_changelog_tail,
        injectors.kill_during_recovery,
        injectors.kill_during_release_swap,
        injectors.kill_during_state_write,
    )
    assert not harness.exit_messages
    for statistic in "sessions reused", "sessions expired", "changelog records compacted away", "purchases checked":
        assert harness.oracle.statistics[statistic], statistic


def test_events_are_applied_exactly_once_under_broker_faults_with_ranker(inject_faults):
    faults = injectors.restart_broker, partial(injectors.reject_writes, topic="recommendations"), injectors.kill_worker
    # The release predicts none of SHIFTED_SESSIONS, so the ranker takes over.
    harness = inject_faults(
        lambda harness: harness.wait_until_answered(3000), *faults, sessions=SHIFTED_SESSIONS, has_ranker=True
    )
    assert harness.oracle.statistics["lists reranked"]
    assert all("refused a write" in message for message in harness.exit_messages)


def test_events_read_by_stalled_worker_past_its_successor_are_read_again(deployment):
    def send_and_read_session_length(event_id):
        deployment.send_events([{"session_id": "s", "item_id": "a", "event_id": event_id}])
        while (response := deployment.read_recommendations(consumer, 1)[0])["event_id"] != event_id:
            pass
        return response["session_length"]

    (stalled := start_patched_worker(deployment, SLOW_REJOIN_PATCH)).wait_for_output("Worker ready")
    consumer = deployment.create_consumer()
    assert send_and_read_session_length("1") == 1
    stalled.process.send_signal(signal.SIGSTOP)
    successor = deployment.start_worker()
    assert send_and_read_session_length("2") == 2
    successor.stop(timeout_seconds=30)
    deployment.send_events([{"session_id": "s", "item_id": "a", "event_id": "3"}])
    stalled.process.send_signal(signal.SIGCONT)
    wait_until(lambda: stalled.read_output().count("Serving partitions") == 2)
    assert send_and_read_session_length("4") == 4


def test_worker_tolerates_broker_outage_until_stall_timeout(tmp_path):
    def send_and_read_session_length():
        deployment.send_events([{"session_id": "s", "item_id": "a"}])
        return deployment.read_recommendations(consumer, 1)[0]["session_length"]

    with KafkaCluster(tmp_path, 1) as cluster, Deployment(cluster.brokers, tmp_path) as deployment:
        # aiokafka leaves the group permanently if it considers the worker idle for this long, which the outage exceeds.
        patch_source = "app.FetchApp = functools.partial(app.FetchApp, broker_max_poll_interval=3)"
        (worker := start_patched_worker(deployment, patch_source)).wait_for_output("Worker ready")
        consumer = deployment.create_consumer()
        assert send_and_read_session_length() == 1
        cluster.nodes[0].stop()
        cluster.start_node(0)
        assert send_and_read_session_length() == 2
        warning_count = worker.read_output().count("No Kafka broker answers")
        cluster.nodes[0].stop(timeout_seconds=0)
        wait_until(lambda: worker.read_output().count("No Kafka broker answers") > warning_count)
        worker.process.send_signal(signal.SIGUSR1)
        assert "No Kafka broker answers. Gave up" in wait_for_exit_message(worker)


def start_worker_and_delete_topic(deployment, admin, name):
    (worker := start_patched_worker(deployment)).wait_for_output("Worker ready")
    admin.delete_topics([name])[name].result()
    worker.wait_for_output(f"no longer has the topic {name}")
    return worker


def test_deleted_events_topic_stops_worker(deployment):
    admin, name = AdminClient({"bootstrap.servers": deployment.brokers}), f"{deployment.prefix}.events"
    worker = start_worker_and_delete_topic(deployment, admin, name)
    worker.process.send_signal(signal.SIGUSR1)
    assert f"no longer has the topic {name}. Gave up" in wait_for_exit_message(worker)
    assert name not in admin.list_topics(timeout=60).topics  # although the broker creates topics on demand


def test_recreated_changelog_topic_stops_worker(deployment):
    admin, name = AdminClient({"bootstrap.servers": deployment.brokers}), f"{deployment.prefix}.sessions"
    worker = start_worker_and_delete_topic(deployment, admin, name)
    admin.create_topics([NewTopic(name, 4)])[name].result()
    assert f"{name} was made anew" in wait_for_exit_message(worker)


async def test_unreadable_changelog_stops_worker(deployment):
    await ensure_topics(Settings(brokers=deployment.brokers, prefix=deployment.prefix))
    producer = deployment.create_producer()
    producer.produce(f"{deployment.prefix}.sessions", b"\x91\x63", b"\x92\x01\xa1s", 2)
    producer.flush()
    expected = f"Cannot read {deployment.prefix}.sessions:2: Stored sessions have format 99"
    assert expected in deployment.run_command("worker", exit_code=1).stderr


def test_crash_inside_faust_stops_worker(deployment):
    worker = start_patched_worker(deployment, "FetchConsumer.perform_seek = lambda self: 1 / 0")
    assert "ZeroDivisionError" in wait_for_exit_message(worker)


def test_sigterm_stops_worker_waiting_for_unresponsive_broker(tmp_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Deployment(f"127.0.0.1:{server.getsockname()[1]}", tmp_path) as deployment,
    ):
        worker = deployment.start_worker(wait=False)
        server.settimeout(120)
        with server.accept()[0]:
            worker.process.terminate()
            assert worker.process.wait(120) == 0, worker.read_output()

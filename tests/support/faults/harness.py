"""Supervised workers under load. It is single-threaded: every wait also sends events and checks records."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any

import confluent_kafka as kafka
import msgspec
from confluent_kafka.admin import AdminClient, OffsetSpec

from nextpick.config.settings import Settings
from nextpick.sessions.withheld_items import WithholdingEntry
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.ingest.history_sink import copy_to_history
from nextpick.streams.worker.changelog import PartitionState
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import LIBRDKAFKA_PARTITIONER, Deployment
from tests.support.faults.oracle import FEEDS, ReplayOracle
from tests.support.kafka_cluster import KafkaCluster
from tests.support.load import Sessions, decode_recommendation, generate_traffic

WAIT_TIMEOUT_SECONDS = 180
# Stream time starts this far in the past, so that it can jump ahead and still be within Kafka's retention.
STREAM_TIME_LAG_SECONDS = 6 * 86400
EAGER_COMPACTION = {"segment.ms": "1000", "min.cleanable.dirty.ratio": "0.01", "delete.retention.ms": "2000"}
CACHED_SESSION_COUNT = 100  # a third of the open sessions, so that many events read their session from disk
NO_LOGGING = {"log_level": 0}  # librdkafka logs every disconnection from a broker

# What a worker logs at each stage of its start-up.
STARTED, RECOVERING, SERVING, READY = "Scoring on", "Recovering partitions", "Serving partitions", "Worker ready"


class FaultHarness:
    """It uses librdkafka's partitioner, so most events are repartitioned, and a third also update a profile."""

    def __init__(
        self,
        deployment: Deployment,
        cluster: KafkaCluster,
        sessions: Sessions,
        events_per_second: float,
        seed: int,
        sample_interval: int = 5,
        has_ranker: bool = False,
    ) -> None:
        """A list can be compared with its exact value only without the online ranker, which learns as it runs."""
        self.deployment, self.cluster, self.events_per_second = deployment, cluster, events_per_second
        self.rng = random.Random(seed)
        start_time = time.time() - STREAM_TIME_LAG_SECONDS
        self.oracle = ReplayOracle(generate_traffic(sessions, 300), start_time, sample_interval, has_ranker)
        self.state_directory = deployment.directory / Settings().state_directory  # which all workers share
        self.events_topic = f"{deployment.prefix}.events"
        connection = {"bootstrap.servers": deployment.brokers} | NO_LOGGING
        self.admin = AdminClient(connection)
        self.workers: list[ChildProcess] = []
        self.exit_messages: list[str] = []  # the last log line of each worker that exited by itself
        self.deleted_event_count = 0  # that a fault deleted before any worker read them
        (deployment.directory / "nextpick.toml").write_text(
            f"online_ranker = {str(has_ranker).lower()}\n[feeds.for_you]\n"
        )
        deployment.run_command("topics")
        deployment.configure_topic("sessions", EAGER_COMPACTION)
        consumers = map(deployment.create_consumer, ["recommendations", "recommendations.for_you"])
        self._consumers = dict(zip(FEEDS, consumers, strict=True))
        self._group_consumer = kafka.Consumer(connection | {"group.id": f"{deployment.prefix}.workers"})
        deployment.callback(self._group_consumer.close)
        self._event_remainder, self._last_poll_time, self.is_sending = 0.0, time.monotonic(), False
        self.set_worker_count(1)
        self.recreate_producer()
        self.is_sending = True

    def send_events(self, count: int, producer: kafka.Producer | None = None, invisible: bool = False) -> None:
        producer = self.producer if producer is None else producer  # an idle producer is falsy
        for _ in range(count):
            event = self.oracle.generate_invisible_event() if invisible else self.oracle.generate_event()
            self.deployment.produce_event(producer, event, timestamp=self.oracle.stream_time_ms)

    def wait_until(self, condition: Callable[[], Any]) -> None:
        deadline = time.monotonic() + WAIT_TIMEOUT_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                progress = f"{self.oracle.count_answered_events()} of {len(self.oracle)} events answered"
                summary = f"Timed out after {WAIT_TIMEOUT_SECONDS} s with {progress}; exits: {self.exit_messages}"
                raise TimeoutError("\n".join([summary, *(worker.read_output()[-2500:] for worker in self.workers)]))
            self._poll_kafka()
            self._restart_exited_workers()
            time.sleep(0.02)

    def wait_random_interval(self, min_seconds: float, max_seconds: float) -> None:
        end_time = time.monotonic() + self.rng.uniform(min_seconds, max_seconds)
        self.wait_until(lambda: time.monotonic() > end_time)

    def wait_until_answered(self, extra_event_count: int = 50) -> None:
        """Send `extra_event_count` events, so that every partition gets some, and wait until all are answered."""
        self.send_events(extra_event_count)
        sent_count = len(self.oracle)
        self.wait_until(lambda: self.oracle.count_answered_events() >= sent_count)

    def wait_for_output(self, worker: ChildProcess, text: str, count: int = 1) -> None:
        """Wait until `worker` has logged `text` `count` times, or has exited."""
        self.wait_until(lambda: worker.read_output().count(text) >= count or worker not in self.workers)

    def drain_events(self) -> None:
        """Stop sending, and wait until every event is answered and its offset is committed."""
        self.is_sending = False
        self.wait_until_answered()
        self.wait_until(lambda: self._is_fully_committed(self.list_partitions("events")))

    def recreate_producer(self) -> None:
        config = {"allow.auto.create.topics": False} | NO_LOGGING
        self.producer = self.deployment.create_producer(LIBRDKAFKA_PARTITIONER, **config)

    def start_worker(self) -> ChildProcess:
        flags = "--device", "cpu", "--cached-sessions", CACHED_SESSION_COUNT
        self.workers.append(self.deployment.start_worker(*flags, wait=False))
        return self.workers[-1]

    def kill_worker(self, worker: ChildProcess) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            worker.process.kill()

    def stop_worker(self, worker: ChildProcess) -> None:
        self.wait_for_output(worker, STARTED)  # until then it has not connected to Kafka, and SIGTERM just ends it
        if worker in self.workers:
            self.workers.remove(worker)
            worker.process.terminate()
            self.wait_until(lambda: worker.process.poll() is not None)
            assert worker.process.returncode == 0, worker.read_output()

    def set_worker_count(self, count: int) -> None:
        """Start or stop workers, and wait until all `count` are ready."""
        while len(self.workers) > count:
            self.stop_worker(self.rng.choice(self.workers))
        while len(self.workers) < count:
            self.start_worker()
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self.wait_until(lambda: all(READY in worker.read_output() for worker in self.workers))

    def list_partitions(self, topic: str) -> list[kafka.TopicPartition]:
        name = f"{self.deployment.prefix}.{topic}"
        metadata = self.admin.list_topics(timeout=60).topics.get(name)
        return [kafka.TopicPartition(name, partition) for partition in sorted(metadata.partitions)] if metadata else []

    def update_history(self) -> History:
        history = History(ObjectStore(self.deployment.store))
        asyncio.run(copy_to_history(history, Settings(brokers=self.deployment.brokers, prefix=self.deployment.prefix)))
        return history

    def finish_and_count_violations(self) -> dict[str, int]:
        """Stop the load and the workers, and return the count of each type of violation."""
        self.drain_events()
        self.set_worker_count(0)
        for _ in range(10):
            self._poll_kafka()
        history = self.update_history()
        history_counts = dict(history.read_stored_events()["event_id"].value_counts().iter_rows())
        self.oracle.check_final_state(ObjectStore(self.deployment.store), self._recover_sessions(), history_counts)
        self.oracle.check_purchases(self._read_withheld_entries())
        return {**self.oracle.violations, "losses miscounted": abs(history.state.lost_count - self.deleted_event_count)}

    def _poll_kafka(self) -> None:
        previous_poll_time, self._last_poll_time = self._last_poll_time, time.monotonic()
        if self.is_sending:
            due_count = (self._last_poll_time - previous_poll_time) * self.events_per_second
            count, self._event_remainder = divmod(self._event_remainder + due_count, 1)
            self.send_events(int(count))
            self.producer.poll(0)
        for feed, consumer in self._consumers.items():
            for message in consumer.consume(20_000, 0):
                if not message.error():
                    self.oracle.check_record(feed, decode_recommendation(message.value()))

    def _restart_exited_workers(self) -> None:
        for worker in [worker for worker in self.workers if worker.process.poll() is not None]:
            assert worker.process.returncode == 1, worker.read_output()
            self.exit_messages.append(worker.read_output().splitlines()[-1])
            self.workers.remove(worker)
            self.start_worker()

    def _get_end_offset(self, partition: kafka.TopicPartition) -> int:
        return self.admin.list_offsets({partition: OffsetSpec.latest()})[partition].result(60).offset

    def _is_fully_committed(self, partitions: list[kafka.TopicPartition]) -> bool:
        try:
            committed = self._group_consumer.committed(partitions, 30)
            return all(max(0, partition.offset) == self._get_end_offset(partition) for partition in committed)
        except kafka.KafkaException:  # a leader or the coordinator is moving
            return False

    def _read_withheld_entries(self) -> list[WithholdingEntry]:
        consumer, [partition] = self.deployment.create_consumer("withheld"), self.list_partitions("withheld")
        end_offset, values = self._get_end_offset(partition), {}

        def read_to_end() -> bool:
            values.update({each.key(): each.value() for each in consumer.consume(100_000, 0.1) if not each.error()})
            return max(0, consumer.position([partition])[0].offset) >= end_offset

        self.wait_until(read_to_end)
        return [msgspec.msgpack.decode(key, type=WithholdingEntry) for key, value in values.items() if value]

    def _recover_sessions(self) -> list[PartitionState]:
        """Return each partition's state, as the next worker would recover it from the changelog."""
        consumer, partitions = self.deployment.create_consumer("sessions"), self.list_partitions("sessions")
        states, end_offsets = [PartitionState() for _ in partitions], list(map(self._get_end_offset, partitions))

        def read_to_end() -> bool:
            for message in consumer.consume(100_000, 0.1):
                if not message.error():
                    states[message.partition()].restore_records([(message.key(), message.value())])
                    self.oracle.statistics["changelog records compacted away"] -= 1
            return all(position.offset >= end_offsets[position.partition] for position in consumer.position(partitions))

        self.oracle.statistics["changelog records compacted away"] += sum(end_offsets)
        self.wait_until(read_to_end)
        return states

"""One deployment of nextpick under test, driven from outside: through its command line and through librdkafka."""

import json
import os
import secrets
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import confluent_kafka as kafka
import msgspec
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource

from nextpick.utils.processes import NEXTPICK_COMMAND, ChildProcess, find_free_port, run_child_process

# librdkafka's names for the default partitioner of the Java client, which is also nextpick's, and for its own.
JAVA_PARTITIONER, LIBRDKAFKA_PARTITIONER = "murmur2_random", "consistent_random"


def wait_until(
    condition: Callable[[], Any],
    timeout_seconds: float = 60,
    interval_seconds: float = 0.05,
    description: str | None = None,
) -> Any:
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {timeout_seconds} s waiting for {description or condition}")
        time.sleep(interval_seconds)
    return result


class Deployment(ExitStack):
    """Has its own topic prefix and working directory. The processes that it starts end with its `with` block."""

    def __init__(self, brokers: str, directory: Path, store: Path | str | None = None) -> None:
        super().__init__()
        self.brokers, self.prefix = brokers, f"test{secrets.token_hex(4)}"
        self.directory = directory / self.prefix
        self.directory.mkdir()
        self.store = str(store or self.directory / "store")
        self.processes: list[ChildProcess] = []
        settings = {"NEXTPICK_BROKERS": brokers, "NEXTPICK_PREFIX": self.prefix, "NEXTPICK_STORE": self.store}
        self.process_options: dict[str, Any] = {"env": os.environ | settings, "cwd": self.directory}

    def run_command(self, *arguments: object, exit_code: int = 0) -> subprocess.CompletedProcess[str]:
        """Run `nextpick ARGUMENTS` to completion, and assert its `exit_code`."""
        command = [*NEXTPICK_COMMAND, *map(str, arguments)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=900, **self.process_options)
        assert result.returncode == exit_code, result.stdout + result.stderr
        return result

    def start_process(self, command: Iterable[object], name: str) -> ChildProcess:
        log_path = self.directory / f"{name}-{len(self.processes)}.log"
        process = run_child_process(list(command), log_path, stop_timeout_seconds=0.01, **self.process_options)
        self.processes.append(self.enter_context(process))
        return self.processes[-1]

    def start_command(self, *arguments: object) -> ChildProcess:
        return self.start_process([*NEXTPICK_COMMAND, *arguments], str(arguments[0]))

    def start_worker(self, *flags: object, wait: bool = True) -> ChildProcess:
        """Return the worker's process, with the address of its HTTP server as `url`."""
        port = find_free_port()
        worker = self.start_command("worker", "--http", f"127.0.0.1:{port}", *flags)
        worker.url = f"http://127.0.0.1:{port}"
        if wait:
            worker.wait_for_output("Worker ready")
        return worker

    def list_releases(self) -> list[dict[str, Any]]:
        return json.loads(self.run_command("releases", "list", "--json").stdout)

    def create_producer(self, partitioner: str = JAVA_PARTITIONER, **config: object) -> kafka.Producer:
        config = {"enable.idempotence": True, "queue.buffering.max.messages": 2_000_000} | config
        return kafka.Producer({"bootstrap.servers": self.brokers, "partitioner": partitioner} | config)

    def produce_event(self, producer: kafka.Producer, event: dict[str, Any], **options: Any) -> None:
        key = str(event.get("session_id") or event["user_id"])
        producer.produce(f"{self.prefix}.events", msgspec.json.encode(event), **{"key": key} | options)

    def send_events(
        self, events: Iterable[dict[str, Any]], partitioner: str = JAVA_PARTITIONER, **options: Any
    ) -> None:
        producer = self.create_producer(partitioner)
        for event in events:
            self.produce_event(producer, event, **options)
        assert producer.flush(60) == 0

    def send_items(self, items: Mapping[str, dict[str, Any] | None]) -> None:
        """Write each item's metadata to the items topic. None writes a tombstone."""
        producer = self.create_producer()
        for item_id, metadata in items.items():
            producer.produce(f"{self.prefix}.items", metadata and msgspec.json.encode(metadata), item_id)
        assert producer.flush(60) == 0

    def configure_topic(self, topic: str, configs: Mapping[str, str]) -> None:
        admin = AdminClient({"bootstrap.servers": self.brokers})
        entries = [ConfigEntry(*pair, incremental_operation=AlterConfigOpType.SET) for pair in configs.items()]
        resource = ConfigResource("topic", f"{self.prefix}.{topic}", incremental_configs=entries)
        admin.incremental_alter_configs([resource])[resource].result()

    def create_consumer(self, topic: str = "recommendations") -> kafka.Consumer:
        """Return a consumer that reads every partition of `topic` from its beginning."""
        config = {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 50}
        consumer = kafka.Consumer({"bootstrap.servers": self.brokers, "fetch.queue.backoff.ms": 5} | config)
        self.callback(consumer.close)
        name = f"{self.prefix}.{topic}"
        partitions = consumer.list_topics(timeout=30).topics[name].partitions
        consumer.assign([kafka.TopicPartition(name, partition, kafka.OFFSET_BEGINNING) for partition in partitions])
        return consumer

    def read_records(self, consumer: kafka.Consumer, count: int, timeout_seconds: float = 60) -> list[kafka.Message]:
        records: list[kafka.Message] = []
        deadline = time.monotonic() + timeout_seconds
        while len(records) < count:
            records += consumer.consume(min(count - len(records), 10_000), 0.05)
            if time.monotonic() > deadline:
                progress = f"Received {len(records)} of {count} records in {timeout_seconds} s."
                raise TimeoutError(f"{progress}\n{self.read_logs()}")
        return records

    def read_recommendations(self, consumer: kafka.Consumer, count: int) -> list[dict[str, Any]]:
        return [msgspec.json.decode(record.value()) for record in self.read_records(consumer, count)]

    def read_logs(self) -> str:
        """Return the end of each process's output."""
        return "\n".join(f"{process.log_path.name}:\n{process.read_output()[-2500:]}" for process in self.processes)


def read_metric(worker: ChildProcess, name: str) -> float:
    """Return the first sample of the worker's metrics whose line starts with `nextpick_<name>`, or 0."""
    with urlopen(f"{worker.url}/metrics") as response:
        lines = response.read().decode().splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"nextpick_{name}")), 0)


@contextmanager
def run_kafka_broker(directory: Path) -> Iterator[str]:
    """Run `nextpick broker`, and yield its address."""
    port = find_free_port()
    command = [*NEXTPICK_COMMAND, "broker", "--port", port, "--data", directory / "kafka"]
    with run_child_process(command, directory / "broker.log") as broker:
        broker.wait_for_output("Kafka ready", 300)
        yield f"127.0.0.1:{port}"

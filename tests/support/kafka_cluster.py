"""Kafka nodes on loopback that can be stopped and started individually."""

from contextlib import ExitStack
from pathlib import Path
from typing import Self

from nextpick.demo.local_broker import generate_cluster_id, run_local_broker
from nextpick.utils.processes import ChildProcess, find_free_port


class KafkaCluster(ExitStack):
    """Node 0 is also the only controller. The log cleaner checks for work five times a second."""

    def __init__(self, directory: Path, node_count: int) -> None:
        super().__init__()
        self._directory, self._cluster_id = directory, generate_cluster_id()
        self._controller = f"127.0.0.1:{find_free_port()}"
        self._ports = [find_free_port() for _ in range(node_count)]
        self.brokers = ",".join(f"127.0.0.1:{port}" for port in self._ports)
        self.nodes: dict[int, ChildProcess] = {}

    def __enter__(self) -> Self:
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            for node_id in range(len(self._ports)):
                self.start_node(node_id)
            on_failure.pop_all()
        return self

    def start_node(self, node_id: int) -> None:
        port = self._ports[node_id]
        properties = {
            "node.id": node_id,
            "process.roles": "broker" if node_id else "broker,controller",
            "controller.quorum.voters": f"0@{self._controller}",
            "listeners": f"PLAINTEXT://127.0.0.1:{port}" + ("" if node_id else f",CONTROLLER://{self._controller}"),
            "offsets.topic.replication.factor": len(self._ports),
            "transaction.state.log.replication.factor": len(self._ports),
            "log.cleaner.backoff.ms": 200,
            "log.cleaner.dedupe.buffer.size": 16 << 20,
            "broker.heartbeat.interval.ms": 500,
            "broker.session.timeout.ms": 5000,
            # Test events have old timestamps. A restarted node would expire their producer, and store a retry twice.
            "producer.id.expiration.ms": 2**31 - 1,
        }
        broker = run_local_broker(
            port,
            self._directory / f"node-{node_id}",
            stop_timeout_seconds=0,
            extra_properties="\n".join(f"{name}={value}" for name, value in properties.items()),
            cluster_id=self._cluster_id,
        )
        self.nodes[node_id] = self.enter_context(broker)

"""The services that the Kafka benchmarks compare: configurations of nextpick, and the baselines."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.result_files import REPOSITORY
from nextpick.utils.processes import ChildProcess
from tests.support.deployment import JAVA_PARTITIONER, LIBRDKAFKA_PARTITIONER, Deployment


@dataclass(frozen=True)
class Contender:
    """A nextpick worker or, if `module` is set, that module of `benchmarks.baselines`."""

    backlog_size: int = 400_000  # events; chosen so that all contenders drain in about the same time
    device: str = "cpu"
    search: str = "auto"
    partitioner: str | None = JAVA_PARTITIONER  # None sends events without keys
    has_catalogue: bool = False
    extra_feeds: tuple[str, ...] = ()  # that its nextpick.toml serves in addition to `next`
    has_users: bool = False
    event_type_fractions: tuple[tuple[str, float], ...] = ()  # the other events are views
    source_directory: Path | None = None  # the PYTHONPATH of another checkout's nextpick
    module: str | None = None
    module_arguments: tuple[str, ...] = ()

    def start_service(self, deployment: Deployment, gru_store: Path | None = None) -> ChildProcess:
        """Start the service without waiting for it. `gru_store` holds the model of the baselines that have one."""
        environment = deployment.process_options["env"]
        if self.module:
            environment["PYTHONPATH"] = os.pathsep.join([str(REPOSITORY), *sys.path])
            command = [sys.executable, "-m", f"benchmarks.baselines.{self.module}"]
            arguments = [deployment.brokers, deployment.prefix, gru_store, *self.module_arguments]
            return deployment.start_process([*command, *arguments], self.module)
        if self.source_directory:
            environment["PYTHONPATH"] = str(self.source_directory)
        return deployment.start_worker("--device", self.device, "--search", self.search, wait=False)


THROUGHPUT_CONTENDERS = {
    "nextpick": Contender(),
    "catalogue": Contender(has_catalogue=True),
    "exact-search": Contender(180_000, search="exact"),
    "librdkafka-keys": Contender(partitioner=LIBRDKAFKA_PARTITIONER),
    "no-keys": Contender(300_000, partitioner=None),
    "indexed": Contender(350_000, module="batching", module_arguments=("indexed",)),
    "tuned": Contender(60_000, module="batching"),
    "idiomatic": Contender(4500, module="idiomatic"),
}
FEEDBACK_CONTENDERS = {
    "views": Contender(has_users=True),
    "purchases": Contender(has_users=True, event_type_fractions=(("purchase", 0.05), ("dislike", 0.02))),
}
LATENCY_CONTENDERS = {"relay": Contender(module="relay"), "nextpick": Contender()}

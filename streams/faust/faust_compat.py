"""Every use of Faust's private API. The base classes here expose it as hooks that this package implements."""

import asyncio
import json
from collections.abc import Callable
from typing import Any, ClassVar

import faust
import mode
from aiokafka import AIOKafkaConsumer, TopicPartition
from faust.app.base import BootStrategy
from faust.assignor import PartitionAssignor
from faust.tables.manager import TableManager
from faust.transport.drivers import aiokafka as faust_driver
from faust.types import TP, ConsumerMessage
from mode.utils.futures import maybe_async


class _SameLoopConsumerThread(faust_driver.AIOKafkaConsumerThread):
    """Runs Faust's consumer thread on the main loop, so a fetch costs no thread switch and cannot race a rebalance."""

    wait_for_shutdown = False
    start, crash = mode.Service.start, mode.Service.crash
    maybe_start, _stopped_set = mode.Service.maybe_start, mode.Service._stopped_set
    _stop_futures = mode.Service._stop_futures

    async def call_thread(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return await maybe_async(function(*args, **kwargs))

    async def on_stop(self) -> None:
        if self._consumer is not None:
            await self._consumer.stop()

    def close(self) -> None:
        """Do nothing. Faust would leave the group here, before the last checkpoint."""

    def _create_consumer(self, loop: asyncio.AbstractEventLoop) -> AIOKafkaConsumer:
        kafka_consumer = super()._create_consumer(loop)
        self.consumer.configure_kafka_consumer(kafka_consumer)
        return kafka_consumer


class BaseConsumer(faust_driver.Consumer):
    """A Faust consumer that runs on the main loop, and leaves fetching to its subclass."""

    def configure_kafka_consumer(self, kafka_consumer: AIOKafkaConsumer) -> None:
        """Configure `kafka_consumer`, which Faust has created and not yet started."""
        raise NotImplementedError

    async def run_fetch_loop(self, should_stop: Callable[[], bool]) -> None:
        raise NotImplementedError

    @property
    def has_kafka_consumer(self) -> bool:
        return self._thread._consumer is not None

    @property
    def kafka_consumer(self) -> AIOKafkaConsumer:
        return self._thread._ensure_consumer()

    def is_changelog_partition(self, topic_partition: TP) -> bool:
        return self._is_changelog_tp(topic_partition)

    def list_active_changelog_partitions(self) -> list[TP]:
        """Return the changelog partitions that Faust's recovery has not paused."""
        return list(filter(self._is_changelog_tp, self._active_partitions))

    async def send_message(self, topic_partition: TopicPartition, offset: int, value: object) -> None:
        """Pass `value` as one event to the agent or the table that reads `topic_partition`."""
        message = ConsumerMessage(*topic_partition, offset, 0.0, 0, None, None, value, None, 0, 0, TP(*topic_partition))
        message.generation_id = self.app.consumer_generation_id
        await self.callback(message)

    async def on_task_error(self, error: BaseException) -> None:
        """Do nothing. Faust would commit here."""

    def verify_event_path(self, now: float, topic_partition: TP) -> None:
        """Do nothing. Faust's check for stalls expects an event for each record."""

    async def _drain_messages(self, fetcher: mode.Service) -> None:
        await self.run_fetch_loop(lambda: self.should_stop or fetcher.should_stop)

    def _new_consumer_thread(self) -> _SameLoopConsumerThread:
        return _SameLoopConsumerThread(self, loop=self.loop, thread_loop=self.loop, beacon=self.beacon)


class _TableManager(TableManager):
    async def on_start(self) -> None:
        """Start as Faust does, but wait for the agents in place of a fixed delay of one second."""
        await self.app.agents.wait_until_agents_started()
        await self._update_channels()
        await self.recovery.start()


class _ConsumerOnlyBootStrategy(BootStrategy):
    enable_kafka_producer = False


class CustomStoreTable(faust.Table):
    """A table whose store class is `options["store_class"]`."""

    def _new_store(self) -> Any:
        return self.options["store_class"]("memory://", self.app, self, loop=self.loop)


class BaseApp(faust.App):
    """A Faust app that has no producer, consumes with `consumer_class`, and reports every crash to `report_failure`."""

    BootStrategy = _ConsumerOnlyBootStrategy
    consumer_class: ClassVar[type[BaseConsumer]]

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, TableManager=_TableManager, Table=CustomStoreTable, **settings)
        self.assigned_rebalance_count = 0  # `rebalancing_count` when an assignment was last applied

    def report_failure(self, error: BaseException) -> None:
        raise NotImplementedError

    @property
    def has_consumer(self) -> bool:
        """Whether `consumer` exists. Reading `consumer` would create it."""
        return self._consumer is not None

    async def crash(self, error: BaseException) -> None:
        self.report_failure(error)

    def _crash(self, error: BaseException) -> None:
        """Report `error`. This is the only call that the app gets when one of its services crashes."""
        self.report_failure(error)

    async def on_first_start(self) -> None:
        """Do nothing. Faust would create a data directory that nothing uses."""

    async def _on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        self.consumer.pause_partitions(assigned)  # Faust pauses them only after several awaits
        await super()._on_partitions_assigned(assigned, generation_id)
        self.assigned_rebalance_count = self.rebalancing_count

    def _init_fixups(self) -> list[Any]:
        """Return no fixups. Faust would load Django whenever DJANGO_SETTINGS_MODULE is set."""
        return []

    def _new_transport(self) -> faust_driver.Transport:
        transport = faust_driver.Transport(self.conf.broker_consumer, self)
        transport.Consumer = self.consumer_class
        return transport


class BaseAssignor(PartitionAssignor):
    """Gives access to the compressed JSON object that Faust sends with each member's assignment."""

    def read_user_data(self, assignment: Any) -> dict[str, Any]:
        return json.loads(self._decompress(assignment.user_data))

    def update_user_data(self, assignment: Any, /, **fields: object) -> Any:
        """Return a copy of `assignment` whose user data includes `fields`."""
        user_data = self._compress(json.dumps(self.read_user_data(assignment) | fields).encode())
        return type(assignment)(assignment.version, assignment.assignment, user_data)

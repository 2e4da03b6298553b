"""The feedback topic: the online metrics and heartbeats that workers publish, summed for the trainer."""

import asyncio
import logging
import secrets
import time
from math import inf
from typing import Literal, NamedTuple

import msgspec
from aiokafka import TopicPartition

from nextpick.config.settings import Settings
from nextpick.experiments.online_metrics import OnlineMetrics, Role
from nextpick.experiments.sequential_test import WORKER_TIMEOUT_SECONDS
from nextpick.streams.kafka.connections import open_consumer
from nextpick.streams.kafka.topics import Topics, list_partitions

log = logging.getLogger(__name__)

MISSING_TOPIC_RETRY_SECONDS, ERROR_RETRY_SECONDS = 1, 10
HEARTBEAT_INTERVAL_SECONDS = 3


class Heartbeat(msgspec.Struct):
    """Evidence that a worker is running and that its feedback reaches the trainer."""

    worker_id: str
    canaries: dict[str, str | None]  # For each feed that the worker serves, the id of the canary that it has loaded.


class FeedbackRecord(msgspec.Struct):
    """What one worker has counted since its previous record. `field(name=...)` is the JSON key on the topic."""

    format: Literal[1]
    metrics: list[OnlineMetrics] = msgspec.field(name="tallies")
    heartbeat: Heartbeat | None = None


class HeartbeatSchedule:
    """Decides when one worker publishes a heartbeat: periodically, and as soon as its canaries change."""

    def __init__(self) -> None:
        self._last_heartbeat = Heartbeat(secrets.token_hex(8), {})
        self._last_time = -inf

    def get_due_heartbeat(self, canaries: dict[str, str | None]) -> Heartbeat | None:
        """Return a heartbeat that reports `canaries`, or None if none is due."""
        now = time.monotonic()
        if canaries == self._last_heartbeat.canaries and now - self._last_time < HEARTBEAT_INTERVAL_SECONDS:
            return None
        self._last_heartbeat, self._last_time = Heartbeat(self._last_heartbeat.worker_id, canaries), now
        return self._last_heartbeat


class _WorkerStatus(NamedTuple):
    receive_time: float  # monotonic
    canaries: dict[str, str | None]


class FeedbackConsumer:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._totals: dict[tuple[str | None, Role, int], OnlineMetrics] = {}
        self._workers: dict[str, _WorkerStatus] = {}
        self._next_offset = 0
        self.ready = asyncio.Event()  # set once the totals include every record that can be read at present
        # `ready` is also set after a failure. This is true only while the topic is being read at its end.
        self.is_current = False
        self.last_error = ""

    def get_loaded_canaries(self, feed: str) -> list[str | None]:
        """Return, for each running worker that serves `feed`, the id of the canary that it has loaded."""
        cutoff = time.monotonic() - WORKER_TIMEOUT_SECONDS
        self._workers = {key: worker for key, worker in self._workers.items() if worker.receive_time > cutoff}
        return [worker.canaries[feed] for worker in self._workers.values() if feed in worker.canaries]

    def get_variant_metrics(self, release_id: str | None, role: Role, canary_number: int) -> OnlineMetrics:
        return self._totals.get(key := (release_id, role, canary_number)) or OnlineMetrics(*key)

    def get_release_metrics(self, release_id: str) -> dict[str, float]:
        """Return the release's metrics over the whole topic. `online_*` and `shadow_*` score the release alone."""
        online, shadow = OnlineMetrics(release_id, "live"), OnlineMetrics(release_id, "shadow")
        for metrics in list(self._totals.values()):
            if metrics.release_id == release_id:
                (shadow if metrics.role == "shadow" else online).add_metrics(metrics)
        summary: dict[str, float] = {}
        for prefix, total in ("online", online), ("shadow", shadow):
            if total.case_count:
                summary[f"{prefix}_hit_rate"] = round(total.hit_rate, 5)
                summary[f"{prefix}_mrr"] = round(total.mrr, 5)
                summary[f"{prefix}_cases"] = total.case_count
        if case_count := online.published_case_count:
            summary["published_hit_rate"] = round(online.published_hit_count / case_count, 5)
            summary["published_mrr"] = round(online.published_reciprocal_rank_sum / case_count, 5)
        if case_count := online.popularity_case_count:
            summary["popularity_hit_rate"] = round(online.popularity_hit_count / case_count, 5)
        return summary

    async def run(self) -> None:
        """Keep the totals current until cancelled, retrying while Kafka or the topic is unavailable."""
        while True:
            try:
                if partitions := await list_partitions(self._settings, Topics.from_settings(self._settings).feedback):
                    await self._consume_partition(partitions[0])
                retry_seconds, self.last_error = MISSING_TOPIC_RETRY_SECONDS, "the feedback topic does not exist"
            except Exception as error:  # Training rounds wait for `ready`, so no error may end this loop.
                log.debug("Cannot read the feedback topic: %s", error)
                retry_seconds, self.last_error = ERROR_RETRY_SECONDS, f"the feedback topic cannot be read: {error!r}"
            self.is_current = False
            self.ready.set()
            await asyncio.sleep(retry_seconds)

    async def _consume_partition(self, partition: TopicPartition) -> None:
        self.ready.clear()
        async with open_consumer(self._settings) as consumer:
            consumer.assign([partition])
            consumer.seek(partition, self._next_offset)
            end_offset = (await consumer.end_offsets([partition]))[partition]
            while True:
                for record in (await consumer.getmany(timeout_ms=100)).get(partition, []):
                    self._apply_record(record.value, is_new=record.offset >= end_offset)
                    self._next_offset = record.offset + 1
                if await consumer.position(partition) >= end_offset:
                    self.is_current, self.last_error = True, ""
                    self.ready.set()

    def _apply_record(self, value: bytes | None, is_new: bool) -> None:
        try:
            record = msgspec.json.decode(value or b"", type=FeedbackRecord)
        except (msgspec.DecodeError, ValueError) as error:
            log.warning("Ignored a record of the feedback topic: %s", error)
            return
        # A heartbeat from before the consumer connected does not show that its worker is still running.
        if record.heartbeat and is_new:
            self._workers[record.heartbeat.worker_id] = _WorkerStatus(time.monotonic(), record.heartbeat.canaries)
        for metrics in record.metrics:
            self._totals.setdefault(metrics.key, OnlineMetrics(*metrics.key)).add_metrics(metrics)

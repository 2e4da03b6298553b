"""Publishes online metrics and heartbeats to the feedback topic, from which the trainer evaluates canaries."""

import asyncio
import time
from collections.abc import Collection

import msgspec

from nextpick.serving.feed_router import FeedRouter
from nextpick.streams.ingest.feedback_consumer import FeedbackRecord, HeartbeatSchedule
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.worker.metrics import WorkerMetrics

PUBLISH_INTERVAL_SECONDS, CANARY_PUBLISH_INTERVAL_SECONDS = 2, 0.2


class FeedbackPublisher:
    def __init__(
        self, topic: str, routers: Collection[FeedRouter], producer: BufferedProducer, metrics: WorkerMetrics
    ) -> None:
        self._topic, self._routers, self._producer, self._metrics = topic, routers, producer, metrics
        self._heartbeat_schedule = HeartbeatSchedule()
        self._reported_unknown_counts: dict[int, int] = {}  # by the variant's cache id

    async def run(self) -> None:
        publish_time = 0.0
        while True:
            await asyncio.sleep(CANARY_PUBLISH_INTERVAL_SECONDS)
            has_canary = any(router.releases.canary_config for router in self._routers)
            if has_canary or time.monotonic() - publish_time > PUBLISH_INTERVAL_SECONDS:
                publish_time = time.monotonic()
                self.publish_metrics()
            self._publish_heartbeat()

    def publish_metrics(self) -> None:
        """Add what was counted since the last call to the Prometheus metrics, and publish the online metrics."""
        previous_counts, self._reported_unknown_counts = self._reported_unknown_counts, {}
        all_online_metrics = []
        for router in self._routers:
            for variant in router.variants:
                total = self._reported_unknown_counts[variant.cache_id] = variant.unknown_item_count
                self._metrics.unknown_items.labels(router.name).inc(total - previous_counts.get(variant.cache_id, 0))
            for online_metrics in router.drain_metrics():
                self._metrics.record_online_metrics(router.name, online_metrics)
                all_online_metrics.append(online_metrics)
        if all_online_metrics:
            self._publish_record(FeedbackRecord(1, all_online_metrics))

    def _publish_heartbeat(self) -> None:
        canaries = {router.name: router.releases.canary for router in self._routers}
        canary_ids = {feed: canary.id if canary else None for feed, canary in canaries.items()}
        if heartbeat := self._heartbeat_schedule.get_due_heartbeat(canary_ids):
            self._publish_record(FeedbackRecord(1, [], heartbeat))

    def _publish_record(self, record: FeedbackRecord) -> None:
        self._producer.enqueue_records(self._topic, 0, [(None, msgspec.json.encode(record), None)])

"""Writes each feed's recommendations to its topic, partitioned by session or user."""

from collections.abc import Iterable, Mapping
from itertools import repeat

from nextpick.serving.feed_router import FeedRouter, RecommendationBatch
from nextpick.streams.kafka.producer import BufferedProducer, ProducerRecord
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.partitioning import compute_partitions, group_by_partition


class RecommendationPublisher:
    def __init__(
        self, topics: Topics, partition_counts: Mapping[str, int], producer: BufferedProducer, metrics: WorkerMetrics
    ) -> None:
        self._topics, self._partition_counts = topics, partition_counts
        self._producer, self._metrics = producer, metrics

    def publish_batch(self, router: FeedRouter, batch: RecommendationBatch) -> None:
        if not batch.values:
            return
        topic = self._topics.get_feed_topic(router.name)
        keys = [(each.event.session_id or each.event.partition_key).encode() for each in batch.updates]
        records: Iterable[ProducerRecord] = zip(keys, batch.values, repeat(None))
        partitions = compute_partitions(keys, self._partition_counts[topic])
        for partition, producer_records in group_by_partition(partitions, records).items():
            self._producer.enqueue_records(topic, partition, producer_records)
        self._metrics.record_recommendations(router.name, len(batch.values), batch.fallback_count)

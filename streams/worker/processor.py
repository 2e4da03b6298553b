"""The path of a batch of Kafka records, from bytes to published recommendations."""

from collections.abc import Iterable, Mapping

from nextpick.config.settings import Settings
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.feed_set import FeedSet
from nextpick.serving.online.counts import OnlineCounts
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.applier import EventApplier
from nextpick.streams.worker.batch_sizer import RecordBatch
from nextpick.streams.worker.batches import make_source_id
from nextpick.streams.worker.checkpoint import Checkpointer
from nextpick.streams.worker.count_exchange import CountExchange
from nextpick.streams.worker.dead_letters import DeadLetterPublisher
from nextpick.streams.worker.decoder import RecordDecoder
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.publisher import RecommendationPublisher
from nextpick.streams.worker.repartition import Repartitioner
from nextpick.streams.worker.session_table import SessionTable
from nextpick.streams.worker.withholding import WithholdingTracker


class Processor:
    def __init__(
        self,
        settings: Settings,
        partition_counts: Mapping[str, int],
        routers: Iterable[FeedRouter],
        counts: OnlineCounts,
        erasures: ErasureLog,
        producer: BufferedProducer,
        metrics: WorkerMetrics,
    ) -> None:
        self._topics = topics = Topics.from_settings(settings)
        self._partition_counts, self._routers = partition_counts, list(routers)
        self._feeds, self._metrics = FeedSet(self._routers, counts), metrics
        self._topic_id_hash = 0  # of the events topic; it changes if that topic is deleted and created again
        self.session_table = table = SessionTable(settings, partition_counts[topics.sessions], erasures, self._routers)
        self.checkpointer = Checkpointer(topics.sessions, table, producer)
        self.dead_letters = DeadLetterPublisher(
            topics.dead_letters, partition_counts[topics.dead_letters], producer, metrics
        )
        self.withholding = WithholdingTracker(settings, self._routers, table, producer)
        self.count_exchange = CountExchange(settings, counts, self._routers, producer, metrics)
        self._decoder = RecordDecoder(settings, table.partition_count, erasures, self.dead_letters, metrics)
        self._repartitioner = Repartitioner(topics.forwarded, table, producer, metrics)
        self._applier = EventApplier(settings, table, erasures, self.dead_letters, metrics)
        self._publisher = RecommendationPublisher(topics, partition_counts, producer, metrics)

    def begin_epoch(self, topic_id_hash: int, claim_time: float) -> None:
        """Start processing on the recovered partitions, from the events topic that has `topic_id_hash`."""
        self._topic_id_hash = topic_id_hash
        event_partitions = range(self._partition_counts[self._topics.events])
        self.session_table.begin_epoch([make_source_id(topic_id_hash, index) for index in event_partitions], claim_time)

    def process_batch(self, records: RecordBatch) -> None:
        """Process `records` with no await, so that a checkpoint has all of their changes and outputs, or none."""
        self.session_table.apply_erasures()
        events = self._decoder.decode_records(records, self._topic_id_hash)  # invalid records become dead letters
        events = self._repartitioner.route_events(events)  # other partitions' events go to the forwarded topic
        applied = self._applier.apply_events(events)  # replay check, erasure, session rules
        self._repartitioner.route_profile_updates(applied.profile_updates)
        self.withholding.apply_batch(applied)  # purchases and negative events follow their user to other sessions
        processed = self._feeds.process_updates(applied.updates)  # online counts, and each feed's pipeline
        self.count_exchange.queue_observations(processed.observations)  # for the other workers
        for router, recommendations in zip(self._routers, processed.recommendations, strict=True):
            self._publisher.publish_batch(router, recommendations)
        self._metrics.record_batch(applied.record_times)
        self.checkpointer.mark_processed(records)

"""Shares the online counts and the rankers' weights between workers, and with later ones, through the counts topic."""

import asyncio
import logging
import secrets
import time
from collections.abc import Iterable, Sequence

from aiokafka import ConsumerRecord

from nextpick.config.settings import Settings
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.online.observations import Observation
from nextpick.streams.kafka.consumers import TailLimits, follow_tail
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.count_messages import decode_message, encode_observations, encode_weights
from nextpick.streams.worker.metrics import WorkerMetrics

log = logging.getLogger(__name__)

OBSERVATION_INTERVAL_SECONDS, WEIGHT_INTERVAL_SECONDS = 0.2, 2
TAIL_LIMITS = TailLimits(record_count=30_000, byte_count=8 << 20, seconds=3)  # what a starting worker reads


class CountExchange:
    """A message's key is the id of the process that wrote it, which has already counted its observations."""

    def __init__(
        self,
        settings: Settings,
        counts: OnlineCounts,
        routers: Iterable[FeedRouter],
        producer: BufferedProducer,
        metrics: WorkerMetrics,
    ) -> None:
        self._settings, self._topic = settings, Topics.from_settings(settings).counts
        self._counts, self._producer, self._metrics = counts, producer, metrics
        self._models = {router.name: router.ranker_model for router in routers if router.ranker_model}
        self._worker_id = secrets.token_hex(8).encode()
        self._pending_observations: list[Observation] = []
        self._has_warned = False
        self.caught_up = asyncio.Event()

    def queue_observations(self, observations: Sequence[Observation]) -> None:
        self._pending_observations += observations

    def publish_messages(self, include_weights: bool = True) -> None:
        """Publish what this worker has learned since the last call."""
        values = list(encode_observations(self._pending_observations))
        self._pending_observations.clear()
        for feed, model in self._models.items() if include_weights else ():
            if weights := model.export_weights():
                values.append(encode_weights(feed, weights))
        if values:
            self._producer.enqueue_records(self._topic, 0, [(self._worker_id, value, None) for value in values])

    def apply_records(self, records: Sequence[ConsumerRecord], is_tail: bool = False) -> None:
        """Apply other workers' `records`. Of the weights in the topic's tail, only each feed's newest are used."""
        observations, all_weights = [], list[tuple[str, bytes]]()
        for record in records:
            if record.key == self._worker_id:
                continue
            try:
                message = decode_message(record.value)
            except ValueError as error:
                self._report_invalid_message(error)
                continue
            observations += message.observations
            all_weights += message.weights.items()
        self._counts.add_observations(observations)
        self._metrics.shared_observations.inc(len(observations))
        for feed, weights in dict(all_weights).items() if is_tail else all_weights:
            try:
                if model := self._models.get(feed):
                    model.merge_weights(weights)
            except ValueError as error:
                self._report_invalid_message(error)

    async def follow_topic(self) -> None:
        async for records in follow_tail(self._settings, self._topic, TAIL_LIMITS):
            self.apply_records(records, is_tail=not self.caught_up.is_set())
            self.caught_up.set()
            await asyncio.sleep(0)

    async def publish_periodically(self) -> None:
        weight_time = time.monotonic()
        while True:
            await asyncio.sleep(OBSERVATION_INTERVAL_SECONDS)
            if include_weights := time.monotonic() - weight_time >= WEIGHT_INTERVAL_SECONDS:
                weight_time = time.monotonic()
            self.publish_messages(include_weights)

    def _report_invalid_message(self, error: ValueError) -> None:
        self._metrics.invalid_count_messages.inc()
        if not self._has_warned:  # a foreign producer would flood the log
            self._has_warned = True
            log.warning("Skipped a message of %s; further ones are only counted: %s", self._topic, error)

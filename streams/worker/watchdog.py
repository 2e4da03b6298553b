"""Detects failures that Kafka's clients retry indefinitely or never notice, so that no worker stays alive and idle."""

import asyncio
import logging
from collections.abc import Callable, Mapping

from aiokafka import AIOKafkaClient

from nextpick.errors import NextpickError
from nextpick.streams.kafka.connections import BrokerUnavailableError
from nextpick.streams.kafka.topic_metadata import TopicInfo, describe_topics

log = logging.getLogger(__name__)

STALL_TIMEOUT_SECONDS = 60
RETRY_INTERVAL_SECONDS = 0.2

# Values that keep changing in a healthy worker, each keyed by the error message to give if it stops changing.
type ProgressIndicators = Mapping[str, object]


class Watchdog:
    """Only `events_topic` may be recreated or gain partitions. Its entry in `partition_counts` is kept current."""

    def __init__(self, client: AIOKafkaClient, events_topic: str, partition_counts: dict[str, int]) -> None:
        self._client, self._events_topic, self._partition_counts = client, events_topic, partition_counts
        self._topics: dict[str, TopicInfo] = {}
        self._previous_id_hashes: set[int] = set()  # of the events topic
        self._poll_count = 0
        self._last_error = ""

    def get_last_error(self) -> str:
        """Return why the latest request for topic metadata failed, or an empty string if it succeeded."""
        return self._last_error

    async def fetch_topic_id_hashes(self) -> dict[str, int]:
        """Return the current id hash of each topic. Wait while the brokers are unavailable or a topic is missing."""
        while True:
            try:
                topics = await describe_topics(self._client, list(self._partition_counts))
                missing_names = ", ".join(self._partition_counts.keys() - topics.keys())
                message = missing_names and f"Kafka no longer has the topic {missing_names}."
            except BrokerUnavailableError as error:
                message = str(error)
            if not message:
                break
            if message != self._last_error:
                log.warning("%s Waiting for up to %d s.", message, STALL_TIMEOUT_SECONDS)
            self._last_error = message
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)
        self._last_error, self._poll_count = "", self._poll_count + 1
        for name, topic in topics.items():
            self._update_topic(name, topic)
        return {name: topic.topic_id_hash for name, topic in self._topics.items()}

    async def poll_topics(self) -> None:
        while True:
            await self.fetch_topic_id_hashes()
            await asyncio.sleep(1)

    async def detect_stalls(self, get_progress: Callable[[], ProgressIndicators]) -> None:
        """Raise once an indicator is unchanged for STALL_TIMEOUT_SECONDS.

        It counts one-second ticks, which excludes any time during which the process was suspended.
        """
        previous: ProgressIndicators = {}
        stalled_ticks: dict[str, int] = {}
        while True:
            await asyncio.sleep(1)
            current = {"No Kafka broker answers.": self._poll_count, **get_progress()}
            stalled_ticks = {
                message: stalled_ticks[message] + 1 if (message, value) in previous.items() else 0
                for message, value in current.items()
            }
            previous = current
            for message, tick_count in stalled_ticks.items():
                if tick_count >= STALL_TIMEOUT_SECONDS:
                    raise NextpickError(f"{self._last_error or message} Gave up after {STALL_TIMEOUT_SECONDS} s.")

    def _update_topic(self, name: str, topic: TopicInfo) -> None:
        known = self._topics.setdefault(name, topic)
        is_recreated = topic.topic_id_hash != known.topic_id_hash
        has_fewer_partitions = not is_recreated and topic.partition_count < known.partition_count
        if topic.topic_id_hash in self._previous_id_hashes or has_fewer_partitions:
            return  # stale metadata, from a broker that lags behind the one queried before
        if name == self._events_topic:
            if is_recreated:
                self._previous_id_hashes.add(known.topic_id_hash)
                log.warning("%s has been recreated. Any unread records of the deleted topic are lost.", name)
            elif topic.partition_count != known.partition_count:
                log.info("%s now has %d partitions", name, topic.partition_count)
            self._topics[name], self._partition_counts[name] = topic, topic.partition_count
        elif is_recreated or topic.partition_count > self._partition_counts[name]:
            raise NextpickError(f"{name} was made anew or gained partitions under the worker. Restart it.")

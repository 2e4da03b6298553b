"""Names, creates and verifies the topics."""

import asyncio
import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

from aiokafka import AIOKafkaClient, TopicPartition
from aiokafka.admin import NewTopic
from aiokafka.errors import (
    ClusterAuthorizationFailedError,
    InvalidReplicationFactorError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    for_code,
)
from aiokafka.partitioner import murmur2

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.metadata import EntityType
from nextpick.streams.kafka.connections import open_admin, open_client
from nextpick.streams.kafka.topic_configs import ConfigRequirement, Configs, enforce_configs, format_configs
from nextpick.streams.kafka.topic_metadata import describe_topics

log = logging.getLogger(__name__)

MAX_REPLICAS = 3
HASH_MASK = 0x7FFFFFFF
METADATA_POLL_COUNT, METADATA_POLL_SECONDS = 300, 0.05
# It exceeds MAX_BATCH_BYTES. It is not set at creation, where it would lower the broker's default.
_MESSAGE_SIZE_REQUIREMENT = ConfigRequirement("max.message.bytes", "at least", 1_000_000)
_HOUR_MS = 3_600_000
# These two values are the limits of Confluent Cloud.
_MAX_TOMBSTONE_RETENTION_MS = 60_566_400_000
_MIN_COMPACTION_LAG_MS = 7 * 24 * _HOUR_MS


class Topics(NamedTuple):
    events: str
    recommendations: str
    dead_letters: str
    forwarded: str
    sessions: str
    feedback: str
    items: str
    users: str
    withdrawn: str
    withheld: str
    impressions: str
    counts: str

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        events_topic, *other_topics = (f"{settings.prefix}.{name.replace('_', '-')}" for name in cls._fields)
        return cls(settings.events_topic or events_topic, *other_topics)

    def get_feed_topic(self, feed: str) -> str:
        return self.recommendations if feed == DEFAULT_FEED else f"{self.recommendations}.{feed}"

    def get_metadata_topic(self, entity_type: EntityType) -> str:
        return self.items if entity_type == "item" else self.users


def compute_partition(key: str, partition_count: int) -> int:
    """Partition `key` as the Java and aiokafka producers do, so that their events need no repartitioning."""
    return (murmur2(key.encode()) & HASH_MASK) % partition_count


async def ensure_topics(settings: Settings, require_config_access: bool = False) -> dict[str, int]:
    """Create the missing topics, correct the configs of the existing ones, and return each one's partition count.

    A user without the DescribeConfigs ACL gets an error if `require_config_access` is set, and otherwise a warning.
    """
    created_topics: set[str] = set()
    topics = Topics.from_settings(settings)
    required_topics = list(dict.fromkeys([*topics, *map(topics.get_feed_topic, settings.feeds)]))
    async with open_client(settings) as client:
        counts = await _fetch_partition_counts(client, required_topics)
        if settings.events_topic and topics.events not in counts:
            raise NextpickError(f"events_topic is {topics.events}, but {settings.brokers} has no such topic.")
        # The events topic is first: if another process has just created it, the others take its partition count.
        for names in [topics.events], required_topics:
            if missing_topics := [name for name in names if name not in counts]:
                reference_topics = filter(counts.__contains__, (topics.sessions, topics.forwarded, topics.events))
                partition_count = next((counts[name] for name in reference_topics), settings.partitions)
                created_topics |= await _create_topics(settings, missing_topics, partition_count)
                counts = await _wait_for_topics(client, required_topics, missing_topics)
        # An events_topic belongs to another application, so its configs are never changed.
        requirements = {
            name: [*_get_config_requirements(topics, name), _MESSAGE_SIZE_REQUIREMENT]
            for name in required_topics
            if name != settings.events_topic
        }
        read_errors = await enforce_configs(client, requirements)
    _report_unverified_topics(
        {name: error for name, error in read_errors.items() if name not in created_topics}, require_config_access
    )
    if counts[topics.forwarded] != counts[topics.sessions]:
        raise NextpickError(
            f"{topics.forwarded} has {counts[topics.forwarded]} partitions and {topics.sessions} has "
            f"{counts[topics.sessions]}; they must match. Stop the workers and delete both; open sessions then restart."
        )
    return counts


async def list_partitions(settings: Settings, topic: str) -> list[TopicPartition]:
    """Return the partitions of `topic`, or an empty list if it does not exist."""
    async with open_client(settings) as client:
        counts = await _fetch_partition_counts(client, [topic])
    return [TopicPartition(topic, index) for index in range(counts.get(topic, 0))]


async def ensure_partitions(settings: Settings, topic: str) -> list[TopicPartition]:
    """Return the partitions of `topic`, and call `ensure_topics` only if it is missing.

    A client therefore needs no ACL on the topics that it does not use.
    """
    if partitions := await list_partitions(settings, topic):
        return partitions
    if topic not in (counts := await ensure_topics(settings)):
        raise NextpickError(f"There is no topic {topic}. A feed's topic is created when a worker starts with the feed.")
    return [TopicPartition(topic, index) for index in range(counts[topic])]


async def _fetch_partition_counts(client: AIOKafkaClient, names: Sequence[str]) -> dict[str, int]:
    return {name: info.partition_count for name, info in (await describe_topics(client, names)).items()}


def _get_config_requirements(topics: Topics, topic: str) -> list[ConfigRequirement]:
    """Return the configs without which `topic` would lose records or keep erased ones."""
    # With `delete` in the policy, retention would remove the current record of a key.
    compacted = ConfigRequirement("cleanup.policy", "exactly", "compact")
    not_compacted = ConfigRequirement("cleanup.policy", "exactly", "delete")
    # Without a maximum lag, an erased user's records stay until half of the log is uncompacted.
    bounded_lag = ConfigRequirement("max.compaction.lag.ms", "at most", _MIN_COMPACTION_LAG_MS)
    # A tombstone withdraws an item, so it must last until a worker has recorded it in the withdrawn topic.
    long_lived_tombstones = ConfigRequirement("delete.retention.ms", "at least", _MAX_TOMBSTONE_RETENTION_MS)
    return {
        topics.sessions: [compacted, bounded_lag],
        topics.users: [compacted, bounded_lag],
        topics.withheld: [compacted, bounded_lag],
        topics.items: [compacted, long_lived_tombstones],
        topics.withdrawn: [compacted],
        topics.forwarded: [not_compacted],
        topics.feedback: [not_compacted],
        topics.counts: [not_compacted],
        topics.dead_letters: [not_compacted],
        topics.impressions: [not_compacted],
    }.get(topic, [])


def _get_initial_configs(topics: Topics, topic: str) -> Configs:
    defaults: dict[str, dict[str, int]] = {
        # Short segments get compacted soon, which keeps recovery quick.
        topics.sessions: {"segment.ms": _HOUR_MS // 6, "delete.retention.ms": _HOUR_MS},
        topics.withheld: {"segment.ms": _HOUR_MS, "delete.retention.ms": _HOUR_MS},
        topics.feedback: {"retention.ms": 24 * _HOUR_MS, "segment.ms": _HOUR_MS},
        # Only its last few megabytes are ever read again.
        topics.counts: {"retention.ms": 24 * _HOUR_MS, "retention.bytes": 1 << 30, "segment.ms": _HOUR_MS},
    }
    required = {requirement.name: requirement.value for requirement in _get_config_requirements(topics, topic)}
    configs = {"cleanup.policy": "delete", **defaults.get(topic, {}), **required}
    return {name: str(value) for name, value in configs.items()}


def _report_unverified_topics(read_errors: dict[str, str], require_config_access: bool) -> None:
    if not read_errors:
        return
    errors = sorted(set(read_errors.values()))
    message = f"Cannot read the configs of {', '.join(read_errors)}: {', '.join(errors)}."
    if TopicAuthorizationFailedError.__name__ in errors:
        message += " Grant this user the DescribeConfigs ACL on these topics."
        if require_config_access:
            raise NextpickError(message)
    log.warning("%s", message)


async def _create_topics(settings: Settings, names: list[str], partition_count: int) -> set[str]:
    """Create the topics in `names`, and return those that no other process created first."""
    topics = Topics.from_settings(settings)
    shared_topics = topics.items, topics.users, topics.withdrawn, topics.withheld, topics.counts
    counts = dict.fromkeys([*shared_topics, topics.feedback, topics.dead_letters], 1)
    async with open_admin(settings) as admin:
        replicas = settings.replication_factor or min(MAX_REPLICAS, len((await admin.describe_cluster())["brokers"]))
        new_topics = {
            name: NewTopic(name, counts.get(name, partition_count), replicas, None, _get_initial_configs(topics, name))
            for name in names
        }
        response = await admin.create_topics(list(new_topics.values()))
    created_topics = set()
    for name, error_code, *error_message in response.topic_errors:
        if not error_code:
            created_topics.add(name)
        elif error_code != TopicAlreadyExistsError.errno:
            reason = ": ".join(filter(None, [for_code(error_code).__name__, *error_message])).rstrip(".")
            advice = _get_creation_advice(new_topics[name], error_code)
            raise NextpickError(f"Topic {name} is missing and cannot be created: {reason}. {advice}")
    return created_topics


def _get_creation_advice(topic: NewTopic, error_code: int) -> str:
    if error_code in (TopicAuthorizationFailedError.errno, ClusterAuthorizationFailedError.errno):
        return "Run `nextpick topics` as a user who may create topics."
    if error_code == InvalidReplicationFactorError.errno:
        return f"Set replication_factor to a value that the cluster accepts; {topic.replication_factor} was requested."
    return (
        f"The request had partitions={topic.num_partitions}, replication_factor={topic.replication_factor} and the "
        f"configs {format_configs(topic.topic_configs)}. Change those settings, or create the topic manually."
    )


async def _wait_for_topics(client: AIOKafkaClient, names: list[str], new_topics: list[str]) -> dict[str, int]:
    """Return the partition counts of `names`, once the metadata includes all of `new_topics`."""
    for _ in range(METADATA_POLL_COUNT):
        counts = await _fetch_partition_counts(client, names)
        if counts.keys() >= set(new_topics):
            return counts
        await asyncio.sleep(METADATA_POLL_SECONDS)
    raise NextpickError(f"Created {', '.join(new_topics)}, but the brokers do not list them.")

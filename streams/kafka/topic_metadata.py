"""Topic metadata from the brokers. A topic that is deleted and recreated keeps its name, so its id identifies it."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple
from zlib import crc32

from aiokafka import AIOKafkaClient
from aiokafka.errors import KafkaError

from nextpick.streams.kafka.aiokafka_compat import TopicMetadataRequest
from nextpick.streams.kafka.connections import PROBE_TIMEOUT_SECONDS, BrokerUnavailableError


class TopicInfo(NamedTuple):
    partition_count: int
    topic_id_hash: int  # 31 bits; a hash of the name before Kafka 2.8, which has no topic ids
    cluster_id: str | None = None


def format_topic_label(topic: str, topic_id_hash: int) -> str:
    """Return the label of one incarnation of `topic`, within which an offset identifies one record."""
    return f"{topic}@{topic_id_hash:08x}"


async def describe_topics(client: AIOKafkaClient, names: Sequence[str]) -> dict[str, TopicInfo]:
    """Describe the topics in `names` that exist and that this user may describe, through any broker that responds."""
    node_ids = [broker.nodeId for broker in client.cluster.brokers()]
    for node_id in random.sample(node_ids, len(node_ids)):
        with suppress(KafkaError, TimeoutError):
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                response = await client.send(node_id, TopicMetadataRequest(names))
            metadata = response.to_object()
            return {
                topic["topic"]: TopicInfo(
                    len(topic["partitions"]),
                    crc32(topic.get("topic_id") or topic["topic"].encode()) >> 1,
                    metadata["cluster_id"],
                )
                for topic in metadata["topics"]
                if topic["partitions"]
            }
    raise BrokerUnavailableError("No Kafka broker answers.")

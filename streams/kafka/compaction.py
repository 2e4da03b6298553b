"""Makes Kafka compact the idle partitions of the topics that hold personal data.

Kafka never compacts the active segment, and rolls that segment only on an append, even with `max.compaction.lag.ms`.
Without an append, an erased user's records would stay in an idle partition indefinitely.
"""

import asyncio
import logging
import time

import msgspec
from aiokafka.errors import KafkaError

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.streams.kafka.connections import open_producer
from nextpick.streams.kafka.consumers import read_latest_records
from nextpick.streams.kafka.topics import Topics

log = logging.getLogger(__name__)

CHECK_INTERVAL_SECONDS = 3600
MAX_IDLE_SECONDS = 86400
# Readers ignore a tombstone for a key that they do not have. No session has epoch 0 or an empty id.
_UNUSED_SESSION_KEY = msgspec.msgpack.encode((0, ""))
_UNUSED_USER_KEY = b"\0nextpick-segment-roll"
_TAIL_RECORD_COUNT = 2  # the last offset can be a transaction marker, which a consumer does not return


async def roll_idle_segments_periodically(settings: Settings) -> None:
    """Check the sessions, users and withheld topics until cancelled. A failure is logged and retried."""
    topics = Topics.from_settings(settings)
    unused_keys = {
        topics.sessions: _UNUSED_SESSION_KEY,
        topics.users: _UNUSED_USER_KEY,
        topics.withheld: _UNUSED_USER_KEY,
    }
    while True:
        for topic, unused_key in unused_keys.items():
            try:
                await _roll_idle_segments(settings, topic, unused_key)
            except (KafkaError, NextpickError) as error:
                log.error("Cannot append the tombstone that triggers the compaction of %s: %s", topic, error)
        await asyncio.sleep(CHECK_INTERVAL_SECONDS)


async def _roll_idle_segments(settings: Settings, topic: str, unused_key: bytes) -> None:
    """Append a tombstone for `unused_key` to each partition whose last record is older than MAX_IDLE_SECONDS."""
    record_ages = {
        record.partition: time.time() - (record.timestamp or 0) / 1000
        async for record in read_latest_records(settings, topic, _TAIL_RECORD_COUNT)
    }
    if idle_partitions := [partition for partition, age in record_ages.items() if abs(age) > MAX_IDLE_SECONDS]:
        async with open_producer(settings) as producer:
            for partition in idle_partitions:
                await producer.send_and_wait(topic, None, unused_key, partition)

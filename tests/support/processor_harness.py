"""The worker's real processor, with lists in place of Kafka."""

import json
import time
from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

from aiokafka import TopicPartition

from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.online.counts import OnlineCounts
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.processor import Processor


class LoggedEvent(NamedTuple):
    """An event in the events topic, with times in seconds. Its item id is its offset."""

    session_id: str
    record_time: float
    event_time: float | None = None


class FakeProducer:
    """Appends to `records`, by topic and partition, and logs each call in `calls`."""

    def __init__(self):
        self.records, self.written_offsets, self.calls = defaultdict(list), defaultdict(lambda: range(0)), []

    def enqueue_records(self, topic, partition, records):
        topic_partition = TopicPartition(topic, partition)
        self.records[topic_partition] += records
        offsets = self.written_offsets[topic_partition]
        self.written_offsets[topic_partition] = range(offsets.start, offsets.stop + len(records))
        self.calls.append(topic)

    async def flush(self):
        self.calls.append("flush")

    def pop_records(self, topic, partition=0):
        return self.records.pop(TopicPartition(topic, partition), [])


def make_consumer_record(offset, value, key=None, record_time=1):
    return SimpleNamespace(offset=offset, timestamp=record_time * 1000, key=key, value=value, headers=())


def convert_to_consumer_records(producer_records):
    return [make_consumer_record(offset, value, key) for offset, (key, value, _) in enumerate(producer_records)]


class ProcessorHarness:
    """A worker that owns every partition, and has recovered partition 0 from the `changelog` records."""

    def __init__(self, settings, changelog=(), topic_id_hash=1, claim_time=None, partition_count=1):
        self.topics, self.producer, self.metrics = Topics.from_settings(settings), FakeProducer(), WorkerMetrics()
        catalogue, self.counts, feeds = Catalogue(), OnlineCounts(), settings.get_served_feeds()
        self.routers = {name: FeedRouter(name, settings, catalogue, self.counts) for name in feeds}
        counts = dict.fromkeys([*self.topics, *map(self.topics.get_feed_topic, feeds)], partition_count)
        self.processor = Processor(
            settings, counts, self.routers.values(), self.counts, ErasureLog(), self.producer, self.metrics
        )
        self.table = self.processor.session_table
        self.table.assign_partitions(set(range(partition_count)))
        self.table.restore_partition(0, convert_to_consumer_records(changelog), last_offset=len(changelog) - 1)
        self.state = self.table.get_partition(0)
        self.changelog_partition = TopicPartition(self.topics.sessions, 0)
        self.producer.written_offsets[self.changelog_partition] = range(len(changelog), len(changelog))
        self.processor.begin_epoch(topic_id_hash, claim_time or time.time())

    def process_records(self, topic, records, partition=0):
        if records:
            self.processor.process_batch({TopicPartition(topic, partition): records})

    def process_events(self, events, start=0, stop=None):
        """Process `events[start:stop]`, given as the fields of `LoggedEvent`. Return session lengths by offset."""
        records = []
        for offset, event in enumerate(LoggedEvent(*fields) for fields in events):
            value = json.dumps({"session_id": event.session_id, "item_id": offset, "timestamp": event.event_time})
            records.append(make_consumer_record(offset, value.encode(), record_time=event.record_time))
        self.process_records(self.topics.events, records[start:stop])
        return {int(response["id"].split(":")[-1]): response["session_length"] for response in self.pop_responses()}

    def pop_responses(self, feed="next", partition=0):
        records = self.producer.pop_records(self.topics.get_feed_topic(feed), partition)
        return [json.loads(value) for _, value, _ in records]

    async def write_checkpoint(self):
        """Return the changelog records that a checkpoint writes to partition 0."""
        await self.processor.checkpointer.write_checkpoint()
        return self.producer.pop_records(self.topics.sessions)

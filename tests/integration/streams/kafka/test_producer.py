"""BufferedProducer delivers records that exceed a topic's size limit, on real Apache Kafka."""

import random

import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from msgspec.structs import replace

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.streams.kafka.connections import open_producer
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics, ensure_topics


async def send_values(deployment, values, topic_configs, truncate_record=None):
    topic, admin = f"{deployment.prefix}.limited", AdminClient({"bootstrap.servers": deployment.brokers})
    admin.create_topics([NewTopic(topic, 1, config=topic_configs)])[topic].result()
    async with (
        open_producer(Settings(brokers=deployment.brokers)) as client,
        BufferedProducer(client, truncate_record).run_in_background() as producer,
    ):
        producer.enqueue_records(topic, 0, [(None, value, None) for value in values])
    return [record.value() for record in deployment.read_records(deployment.create_consumer("limited"), len(values))]


async def test_rejected_batch_is_split_and_keeps_its_order(deployment):
    values = [b"%04d" % index * 250 for index in range(300)]
    assert await send_values(deployment, values, {"max.message.bytes": "20000"}) == values


async def test_oversized_record_is_compressed(deployment):
    values = [b"before", b"x" * 3_000_000, b"after"]
    assert await send_values(deployment, values, {}) == values


async def test_record_is_truncated_if_the_broker_decompresses_it(deployment):
    def halve_value(topic, record):
        return None, record[1][: len(record[1]) // 2], None

    topic_configs = {"max.message.bytes": "100000", "compression.type": "uncompressed"}
    received = await send_values(deployment, [b"before", b"x" * 320_000, b"after"], topic_configs, halve_value)
    assert received == [b"before", b"x" * 80_000, b"after"]


async def test_record_that_cannot_be_truncated_raises(deployment):
    with pytest.raises(NextpickError, match=r"Raise the topic's max.message.bytes"):
        await send_values(deployment, [random.Random(0).randbytes(30_000)], {"max.message.bytes": "20000"})


async def test_first_write_to_new_topic_does_not_stall_write_to_existing_topic(deployment):
    settings = Settings(brokers=deployment.brokers, prefix=deployment.prefix)
    topics = Topics.from_settings(settings)
    await ensure_topics(settings)
    async with open_producer(settings) as kafka_producer:
        await kafka_producer.client.force_metadata_update()  # of all topics, since it tracks none
        await ensure_topics(replace(settings, feeds={"for_you": Feed()}))
        async with BufferedProducer(kafka_producer).run_in_background() as producer:
            for topic in topics.forwarded, topics.get_feed_topic("for_you"):
                producer.enqueue_records(topic, 0, [(None, b"value", None)])
        assert kafka_producer.client.cluster.topics() == {topics.forwarded, topics.get_feed_topic("for_you")}

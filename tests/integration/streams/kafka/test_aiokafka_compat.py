"""The aiokafka overrides that need a broker. Those that need TLS or request limits are tested in tests/e2e."""

import asyncio
from unittest.mock import Mock

import pytest
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, OffsetAndMetadata, TopicPartition
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError, OffsetOutOfRangeError
from aiokafka.protocol.metadata import MetadataRequest
from aiokafka.record.default_records import _DefaultRecordBatchBuilderPy

from nextpick.config.settings import Settings
from nextpick.streams.kafka import aiokafka_compat
from nextpick.streams.kafka.aiokafka_compat import NO_COMPRESSION, ZSTD_COMPRESSION
from nextpick.streams.kafka.consumers import read_latest_records
from nextpick.streams.kafka.topics import ensure_topics
from tests.support.aiokafka_patches import apply_worker_patches_temporarily


class Latin1Name(str):
    """A header name that is written as Latin-1, as a C producer can write it."""

    def encode(self, encoding):
        return super().encode("latin-1")


@pytest.mark.parametrize("codec", [NO_COMPRESSION, ZSTD_COMPRESSION])
async def test_header_name_that_is_not_utf8_loses_no_record(deployment, codec):
    topic, values = f"{deployment.prefix}.events", [b"%d" % index * 100 for index in range(9)]
    await ensure_topics(settings := Settings(brokers=deployment.brokers, prefix=deployment.prefix))
    async with AIOKafkaProducer(bootstrap_servers=deployment.brokers) as producer:
        for first_index in 0, 3, 6:
            batch = producer.create_batch()
            batch._builder = _DefaultRecordBatchBuilderPy(2, codec, 0, -1, -1, -1, 10_000)
            for index in range(first_index, first_index + 3):
                name = Latin1Name("caf\xe9" if index in (4, 7) else "name")
                batch.append(timestamp=None, key=None, value=values[index], headers=[(name, b"")])
            await (await producer.send_batch(batch, topic, partition=0))
    records = [record async for record in read_latest_records(settings, topic, 100)]
    assert [record.value for record in records] == values
    assert records[4].headers == (("caf\ufffd", b""),)


def test_write_to_closed_uvloop_socket_raises_retriable_error(brokers, monkeypatch):
    async def write_after_close():
        [(host, port)] = aiokafka_compat.parse_broker_addresses(brokers)
        connection = await create_conn(host, port)
        connection._writer.transport.abort()
        await asyncio.sleep(0)  # the socket is now closed, but the connection has not been notified
        await connection.send(MetadataRequest([]))

    apply_worker_patches_temporarily(monkeypatch)
    with pytest.raises(KafkaConnectionError):
        uvloop.run(write_after_close())


@pytest.fixture
def partition(deployment):
    return TopicPartition(f"{deployment.prefix}.items", 0)


@pytest.fixture
def on_metadata_update():
    return Mock(return_value=None)


@pytest.fixture
async def consumer(deployment, partition, on_metadata_update, monkeypatch):
    """The only member of a group, assigned to `partition`, which has one record."""
    apply_worker_patches_temporarily(monkeypatch)
    await ensure_topics(Settings(brokers=deployment.brokers, prefix=deployment.prefix))
    deployment.send_items({"a": {"item_id": "a"}})
    consumer = AIOKafkaConsumer(
        partition.topic, bootstrap_servers=deployment.brokers, group_id=deployment.prefix, enable_auto_commit=False
    )
    aiokafka_compat.configure_group_consumer(consumer, 0.05, on_metadata_update)
    async with consumer:
        await consumer.position(partition)
        yield consumer


async def test_forced_metadata_update_calls_hook(consumer, on_metadata_update):
    on_metadata_update.reset_mock()
    assert await consumer._client.force_metadata_update()
    on_metadata_update.assert_called()


async def test_fetch_after_earliest_offset_request_advances_position(consumer, partition):
    aiokafka_compat.request_earliest_offset(consumer, partition)
    assert aiokafka_compat.get_fetch_position(consumer, partition) is None
    with aiokafka_compat.open_fetch_context(consumer):
        records = await aiokafka_compat.fetch_records(consumer, 30, 10)
    assert [record.key for record in records[partition]] == [b"a"]
    assert aiokafka_compat.get_fetch_position(consumer, partition) == 1


async def test_offset_out_of_range_raises_without_reset_policy(consumer, partition):
    aiokafka_compat.set_auto_offset_reset(consumer, "none")
    consumer.seek(partition, 100)
    with pytest.raises(OffsetOutOfRangeError):
        await aiokafka_compat.fetch_records(consumer, 30, 10)


async def test_commit_of_stale_member_is_rejected(consumer, partition):
    member, offsets = aiokafka_compat.get_group_member(consumer), {partition: OffsetAndMetadata(1, "current")}
    assert await aiokafka_compat.commit_as_member(consumer, member, offsets)
    stale_member = member._replace(member_id="former-member")
    assert not await aiokafka_compat.commit_as_member(consumer, stale_member, {partition: OffsetAndMetadata(0, "")})
    assert await aiokafka_compat.fetch_committed_offsets(consumer, [partition]) == offsets


async def test_member_needs_rejoin_only_after_request(consumer):
    assert await aiokafka_compat.send_heartbeat(consumer)
    aiokafka_compat.raise_group_error(consumer)
    assert not aiokafka_compat.is_rejoin_needed(consumer)
    aiokafka_compat.request_rejoin(consumer)
    assert aiokafka_compat.is_rejoin_needed(consumer)

import asyncio
import json
from contextlib import aclosing

import pytest
from confluent_kafka.admin import AdminClient, NewPartitions

from nextpick.config.settings import Settings
from nextpick.records.item_updates import TOMBSTONE, ItemChanges, ItemUpdates, RemovalLimitError
from nextpick.records.metadata import SideFeatures
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.streams.ingest.metadata_topics import CatalogueConsumer, read_side_features
from nextpick.streams.kafka import item_writer
from nextpick.streams.kafka.item_table import ItemTable
from nextpick.streams.kafka.item_writer import ItemWriter
from nextpick.streams.kafka.topics import compute_partition, ensure_topics
from tests.support.deployment import wait_until


@pytest.fixture
async def writer(deployment):
    settings = Settings(brokers=deployment.brokers, prefix=deployment.prefix, partitions=1)
    await ensure_topics(settings)
    async with aclosing(ItemWriter(settings, timeout_seconds=30)) as writer:
        yield writer


def build_updates(fields_by_id, **options):
    updates = ItemUpdates(**options)
    for item_id, fields in fields_by_id.items():
        updates.add_item({"item_id": item_id} | fields)
    return updates


def produce_record(deployment, topic, key, value, partition=0):
    producer = deployment.create_producer()
    producer.produce(f"{deployment.prefix}.{topic}", value, key, partition)
    assert producer.flush(60) == 0


async def test_snapshot_writes_only_changes(deployment, writer):
    deployment.send_items({str(index): {"price": 1} for index in range(10)})
    items = {str(index): {"price": 1} for index in range(1, 11)} | {"1": {"price": 2}}
    assert await writer.apply_updates(build_updates(items, snapshot=True)) == ItemChanges(1, 1, 8, 1)
    assert await writer.apply_updates(build_updates(items, snapshot=True)) == ItemChanges(unchanged=10)
    await writer.apply_updates(build_updates({"last": {}}))
    records = deployment.read_records(deployment.create_consumer("items"), 14)[10:]
    assert [record.key() for record in records] == [b"1", b"10", b"0", b"last"]
    assert records[2].value() is None


async def test_refused_snapshot_writes_nothing(deployment, writer):
    deployment.send_items({"a": {"price": 1}, "b": {"price": 1}})
    with pytest.raises(RemovalLimitError, match="1 of the 2"):
        await writer.apply_updates(build_updates({"a": {"price": 2}}, snapshot=True))
    assert [await writer.read_value(item_id) for item_id in "ab"] == [b'{"price":1}'] * 2


async def test_concurrent_calls_keep_all_fields(writer):
    await asyncio.gather(*(writer.apply_updates(build_updates({"a": {name: 1}})) for name in "wxyz"))
    assert json.loads(await writer.read_value("a")).keys() == {"item_id", *"wxyz"}


async def test_each_record_is_read_once(deployment, writer, monkeypatch):
    offsets, put_records = [], ItemTable.put_records

    def record_offsets(table, records, withdrawn_topic):
        offsets.extend(record.offset for record in records)
        put_records(table, records, withdrawn_topic)

    monkeypatch.setattr(ItemTable, "put_records", record_offsets)
    deployment.send_items({"a": {"price": 1}, "b": {"price": 1}})
    for price in 2, 3, 4:
        await writer.apply_updates(build_updates({"a": {"price": price}}))
    assert offsets == [0, 1, 2, 3]


async def test_record_of_other_producer_during_earlier_batch_is_kept(deployment, writer, monkeypatch):
    write_records = ItemWriter._write_records

    async def sell_out_then_write(self, records):
        monkeypatch.undo()
        deployment.send_items({"b": {"available": False}})
        await write_records(self, records)

    monkeypatch.setattr(item_writer, "BATCH_SIZE", 1)
    monkeypatch.setattr(ItemWriter, "_write_records", sell_out_then_write)
    settings = Settings(brokers=deployment.brokers, prefix=deployment.prefix)
    await item_writer.send_item_updates(build_updates({"a": {"price": 1}, "b": {"price": 1}}), settings)
    assert json.loads(await writer.read_value("b")) == {"item_id": "b", "available": False, "price": 1}


async def test_item_stays_withdrawn_after_its_tombstone_expires(deployment, writer):
    produce_record(deployment, "withdrawn", "a", b"\1")
    assert await writer.apply_updates(build_updates({"a": {"price": 1}})) == ItemChanges(skipped_ids=["a"])
    assert await writer.read_value("a") == TOMBSTONE


async def test_record_goes_to_each_partition_that_holds_key(deployment, writer):
    assert await writer.read_value("a") is None
    admin, topic = AdminClient({"bootstrap.servers": deployment.brokers}), f"{deployment.prefix}.items"
    admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    wait_until(lambda: len(admin.list_topics(topic).topics[topic].partitions) == 3)
    partitions = sorted({0, 1, 2} - {compute_partition("a", 3)})
    for partition, value in zip(partitions, ['{"available": true}', '{"available": false}'], strict=True):
        produce_record(deployment, "items", "a", value, partition)
    await writer.apply_updates(build_updates({"a": {"price": 1}}))
    records = deployment.read_records(deployment.create_consumer("items"), 4)
    latest_items = {record.partition(): json.loads(record.value()) for record in records}
    assert latest_items == {key: {"item_id": "a", "available": False, "price": 1} for key in partitions}


async def test_only_merged_records_inherit_fields(deployment, writer):
    settings = Settings(brokers=deployment.brokers, prefix=deployment.prefix, partitions=1)
    base_items = {item_id: {"item_id": item_id, "available": False, "brand": "x"} for item_id in "abcd"}
    deployment.send_items({"d": {"price": 1}})
    await writer.apply_updates(build_updates({"b": {"brand": None}}))
    await writer.apply_updates(build_updates({item_id: {"price": 19} for item_id in "abcd"}))
    assert await writer.apply_updates(build_updates({"c": {"price": 19}}, replace=True)) == ItemChanges(updated=1)
    inherited_fields = {"a": {"available": False, "brand": "x"}, "b": {"available": False}, "c": {}, "d": {}}
    expected = {item_id: {"item_id": item_id, "price": 19} | fields for item_id, fields in inherited_fields.items()}
    assert (await read_side_features(settings, SideFeatures(base_items))).items == expected

    catalogue = ReleaseCatalogue.allocate_rows(Catalogue(), list(base_items.values()))
    consumer = CatalogueConsumer(settings, catalogue.topic, producer=None, on_invalid_record=None)
    async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
        task = tasks.create_task(consumer.run(include_users=False))
        await consumer.caught_up.wait()
        task.cancel()
    assert {item_id: catalogue.get_metadata(item_id) for item_id in "abcd"} == expected

import asyncio
import json
from contextlib import asynccontextmanager

import pytest

from nextpick.config.settings import Settings
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.streams.ingest.metadata_topics import (
    CatalogueConsumer,
    delete_user_records,
    read_group_ids,
    read_side_features,
)
from nextpick.streams.kafka import consumers
from nextpick.streams.kafka.consumers import fetch_until
from nextpick.streams.kafka.topics import ensure_topics

# Each is the only record of its key, as it is after compaction.
UNREADABLE_ITEMS = {
    "sold-out": b'{"available": false, "price": "N/A"}',
    "bad-price": b'{"price": "N/A"}',
    "bad-availability": b'{"available": "perhaps"}',
    "wrong-key": b'{"item_id": "other"}',
    "truncated": b'{"available": fal',
}


@pytest.fixture
async def settings(deployment):
    settings = Settings(brokers=deployment.brokers, prefix=deployment.prefix)
    await ensure_topics(settings)
    return settings


def produce_record(deployment, topic, key, value):
    producer = deployment.create_producer()
    producer.produce(f"{deployment.prefix}.{topic}", value, key)
    assert producer.flush(60) == 0


@asynccontextmanager
async def consume_catalogue(settings, on_invalid_record=None, include_users=False):
    """Yield a catalogue that has caught up with the topics and continues to follow them."""
    consumer = CatalogueConsumer(settings, catalogue := Catalogue(), None, on_invalid_record)
    task = asyncio.create_task(consumer.run(include_users))
    try:
        await asyncio.wait_for(consumer.caught_up.wait(), 20)
        yield catalogue
    finally:
        task.cancel()
        await asyncio.wait([task])


async def test_item_update_during_initial_read_of_users_is_applied(deployment, settings, monkeypatch):
    async def fetch_with_delayed_users(consumer, positions, end_offsets):
        user_partitions = [partition for partition in end_offsets if partition.topic.endswith("users")]
        consumer.pause(*user_partitions)
        produce_record(deployment, "items", "a", b'{"available": false}')
        asyncio.get_running_loop().call_later(1, consumer.resume, *user_partitions)
        async for records in fetch_until(consumer, positions, end_offsets):
            yield records

    produce_record(deployment, "users", "u", b"{}")
    monkeypatch.setattr(consumers, "fetch_until", fetch_with_delayed_users)
    async with consume_catalogue(settings, include_users=True) as catalogue, asyncio.timeout(20):
        while not catalogue.is_listed("a"):
            await asyncio.sleep(0.05)
    assert catalogue.get_metadata("a")["available"] is False and "u" in catalogue.users


async def test_unreadable_item_is_unavailable_after_compaction_and_restart(deployment, settings):
    for item_id, value in UNREADABLE_ITEMS.items():
        produce_record(deployment, "items", item_id, value)
    async with consume_catalogue(settings) as catalogue:
        availability = {item_id: catalogue.get_metadata(item_id).get("available") for item_id in UNREADABLE_ITEMS}
    assert availability == dict.fromkeys(UNREADABLE_ITEMS, False)


async def test_unreadable_item_is_unavailable_in_training(deployment, settings):
    produce_record(deployment, "items", "sold-out", b'{"available": true}')
    for item_id, value in UNREADABLE_ITEMS.items():
        produce_record(deployment, "items", item_id, value)
    items = (await read_side_features(settings)).items
    assert {item_id: item["available"] for item_id, item in items.items()} == dict.fromkeys(UNREADABLE_ITEMS, False)


async def test_unreadable_update_withdraws_item_in_running_worker(deployment, settings):
    produce_record(deployment, "items", "a", b'{"available": true}')
    reasons = asyncio.Queue()
    async with consume_catalogue(settings, lambda partition, record, reason: reasons.put_nowait(reason)) as catalogue:
        produce_record(deployment, "items", "a", UNREADABLE_ITEMS["sold-out"])
        assert "price" in await asyncio.wait_for(reasons.get(), 20)
        assert catalogue.get_metadata("a")["available"] is False


async def test_readable_record_restores_item_after_unreadable_one(deployment, settings):
    produce_record(deployment, "items", "a", UNREADABLE_ITEMS["bad-price"])
    produce_record(deployment, "items", "a", b'{"price": 3}')
    async with consume_catalogue(settings) as catalogue:
        assert catalogue.get_metadata("a") == {"item_id": "a", "price": 3}


async def test_unreadable_user_record_is_deleted(deployment, settings):
    produce_record(deployment, "users", "u", b'{"email": "private", "lat": "n/a"}')
    await delete_user_records(["u"], settings)
    _, tombstone = deployment.read_records(deployment.create_consumer("users"), 2, timeout_seconds=10)
    assert (tombstone.key(), tombstone.value()) == (b"u", None)


async def test_erased_users_are_removed_from_unreadable_friend_lists(deployment, settings):
    produce_record(deployment, "users", "a", b'{"friends": ["b"]}')
    produce_record(deployment, "users", "c", b'{"friends": "a|b|d", "lat": "n/a"}')
    produce_record(deployment, "users", "deleted", None)
    assert await delete_user_records(["a", "b", "deleted", "unknown"], settings) == ({"a", "b"}, 1)
    records = deployment.read_records(deployment.create_consumer("users"), 5)
    latest_values = {record.key(): record.value() for record in records}
    assert latest_values[b"a"] is None
    assert json.loads(latest_values[b"c"]) == {"friends": ["d"], "lat": "n/a"}


async def test_group_id_outlives_withdrawal_but_not_replacement(deployment, settings):
    deployment.send_items({item_id: {"group_id": 7} for item_id in ("deleted", "sold-out", "replaced")})
    deployment.send_items({"deleted": None, "sold-out": {"available": False}, "replaced": {"price": 1}})
    assert await read_group_ids(settings) == {"deleted": "7", "sold-out": "7", "replaced": None}

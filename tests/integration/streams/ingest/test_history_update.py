import asyncio
import json
import os
import time

import pytest
from msgspec.structs import replace

from nextpick.config.settings import Duration
from nextpick.storage.history import MERGE_PART_COUNT
from nextpick.storage.history_deletion import erase_ids
from nextpick.storage.impressions import ImpressionHistory, scan_impressions
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.ingest.history_update import update_history
from nextpick.streams.kafka import impression_writer
from nextpick.streams.kafka.impression_writer import ImpressionTopic, ImpressionWriter
from nextpick.streams.kafka.spool import SpoolFile, list_unlocked_files
from nextpick.streams.kafka.topic_metadata import TopicInfo
from nextpick.streams.kafka.topics import ensure_topics
from tests.support.deployment import wait_until
from tests.support.event_history import open_history
from tests.support.history_sink import make_settings
from tests.support.impression_history import commit_impressions, read_impression_ids


@pytest.fixture
async def settings(deployment):
    await ensure_topics(settings := make_settings(deployment, partitions=1))
    return settings


def encode_record(recommendation_id, **fields):
    return json.dumps({"recommendation_id": recommendation_id, "placement": "home"} | fields).encode()


def produce_records(deployment, values):
    producer = deployment.create_producer()
    for value in values:
        producer.produce(f"{deployment.prefix}.impressions", value)
    assert producer.flush(60) == 0


async def copy_impression_ids(settings):
    await update_history(open_history(settings.store), settings)
    return read_impression_ids(ObjectStore(settings.store))


async def test_concurrent_updates_copy_each_record_once(deployment, settings):
    deployment.send_events([{"session_id": "s", "item_id": "a"}])
    produce_records(deployment, [encode_record(7, items=[1, "b"], user_id=3, timestamp="1970-01-01T00:01:00Z")])
    results = await asyncio.gather(*(update_history(open_history(settings.store), settings) for _ in range(3)))
    assert [sum(counts) for counts in zip(*results, strict=True)] == [1, 1]
    impressions = scan_impressions(ObjectStore(settings.store)).collect()
    assert impressions.select("recommendation_id", "items", "user_id", "timestamp").rows() == [
        ("7", ["1", "b"], "3", 60)
    ]


async def test_invalid_record_becomes_dead_letter(deployment, settings):
    produce_records(deployment, [invalid := encode_record("a", placement=""), encode_record("b")])
    assert await copy_impression_ids(settings) == ["b"]
    [dead_letter] = deployment.read_records(deployment.create_consumer("dead-letters"), 1)
    assert (dead_letter.value(), dict(dead_letter.headers())["reason"]) == (invalid, b"placement is empty")


async def test_spool_is_recovered_only_after_its_writer_exits(settings):
    topic = await ImpressionTopic.describe(settings)
    (spool_file := SpoolFile.create(topic.label)).append_record(encode_record("a"))
    assert await copy_impression_ids(settings) == []
    spool_file.close()
    assert await copy_impression_ids(settings) == ["a"]
    assert list_unlocked_files(topic.label) == []


async def test_closing_writer_sends_records_that_could_not_be_spooled(settings, monkeypatch, tmp_path):
    writer = ImpressionWriter(settings, await ImpressionTopic.describe(settings))
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
        writer.write_record(encode_record("a"))
    writer.write_record(encode_record("b"))
    await writer.aclose()
    assert await copy_impression_ids(settings) == ["a", "b"]


async def test_batch_that_cannot_be_sent_is_recovered_later(settings, caplog):
    unreachable = replace(settings, brokers=os.environ["NEXTPICK_BROKERS"], broker_timeout=Duration(0))
    writer = ImpressionWriter(unreachable, await ImpressionTopic.describe(settings))
    writer.write_record(encode_record("a"))
    send_task = asyncio.create_task(writer.run())
    await asyncio.to_thread(wait_until, lambda: "impressions stay in the spool" in caplog.text)
    assert await copy_impression_ids(settings) == ["a"]
    send_task.cancel()


async def test_full_batch_is_left_to_recovery(settings, monkeypatch):
    monkeypatch.setattr(impression_writer, "MAX_OPEN_BATCH_BYTES", 1)
    writer = ImpressionWriter(settings, await ImpressionTopic.describe(settings))
    for recommendation_id in "ab":
        writer.write_record(encode_record(recommendation_id))
    assert await copy_impression_ids(settings) == ["a"]
    await writer.aclose()


async def test_spooled_impression_of_erased_user_is_not_copied(settings):
    spool_file = SpoolFile.create((await ImpressionTopic.describe(settings)).label)
    for user_id in "erased", "kept":
        spool_file.append_record(encode_record(user_id, user_id=user_id, timestamp=time.time()))
    erase_ids(open_history(settings.store), ["erased"])
    spool_file.close()
    assert await copy_impression_ids(settings) == ["kept"]


async def test_clusters_without_topic_ids_have_separate_spools(settings, monkeypatch):
    cluster_ids = ["production", "staging"]

    async def describe_topics(client, names):
        return {names[0]: TopicInfo(1, 0, cluster_ids.pop())}

    monkeypatch.setattr(impression_writer, "describe_topics", describe_topics)
    assert (await ImpressionTopic.describe(settings)).label != (await ImpressionTopic.describe(settings)).label


async def test_update_merges_small_parts(settings):
    store = ObjectStore(settings.store)
    for index in range(MERGE_PART_COUNT):
        commit_impressions(store, [{"recommendation_id": str(index)}])
    assert len(await copy_impression_ids(settings)) == MERGE_PART_COUNT
    assert len(store.list_directory(ImpressionHistory.parts_directory)) == 1

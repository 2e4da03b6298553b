"""The copy from Kafka to the history, under crashes and changes of settings and brokers."""

import asyncio
import time
from pathlib import Path
from zlib import crc32

import confluent_kafka as kafka
import msgspec
import pytest
from confluent_kafka.admin import AdminClient

from nextpick.records.mapping import EventMapping
from nextpick.storage.commit_log import CommitLog
from nextpick.storage.history_deletion import erase_ids
from nextpick.storage.history_imports import import_file
from nextpick.streams.ingest import history_batches, history_sink
from nextpick.streams.ingest.history_sink import copy_to_history
from nextpick.streams.kafka.sending import iter_event_records, send_events
from nextpick.streams.kafka.topic_metadata import describe_topics
from nextpick.streams.kafka.topics import ensure_topics
from tests.support.deployment import Deployment
from tests.support.event_history import open_history, read_stored_item_ids, write_event_file
from tests.support.history_sink import SKU_MAPPING, copy_events, create_events_topic, get_item_ids, make_settings


@pytest.fixture
def deployment(deployment):
    create_events_topic(deployment)
    return deployment


def delete_records(deployment, end_offset):
    admin = AdminClient({"bootstrap.servers": deployment.brokers})
    for future in admin.delete_records([kafka.TopicPartition(f"{deployment.prefix}.events", 0, end_offset)]).values():
        future.result(60)


async def test_each_event_is_copied_once_despite_crashes_and_concurrent_writers(
    brokers, tmp_path, store_url, monkeypatch
):
    monkeypatch.setattr(history_batches, "MAX_BATCH_EVENTS", 1)
    item_ids, append_entry = [f"{index:05}" for index in range(30_000)], CommitLog.append_entry

    def crash_before_append(*arguments):
        raise InterruptedError

    def crash_after_append(*arguments):
        append_entry(*arguments)
        raise InterruptedError

    with Deployment(brokers, tmp_path, store_url) as deployment:
        await ensure_topics(settings := make_settings(deployment))
        deployment.send_events({"session_id": key, "item_id": key, "padding": "x" * 200} for key in item_ids[:-1])
        deployment.send_events([{"session_id": "no item"}])
        for crash in crash_before_append, crash_after_append:
            with monkeypatch.context() as patch, pytest.raises(InterruptedError):
                patch.setattr(CommitLog, "append_entry", crash)
                await copy_events(deployment)
        assert 0 < len(read_stored_item_ids(store_url)) < len(item_ids) - 1
        await asyncio.gather(copy_events(deployment), copy_events(deployment))
        deployment.send_events([{"session_id": "s", "item_id": item_ids[-1]}])
    assert [await copy_to_history(open_history(store_url), settings) for _ in range(2)] == [1, 0]
    assert read_stored_item_ids(store_url) == item_ids


async def test_records_skipped_without_mapping_are_copied_with_it(deployment):
    deployment.send_events({"session_id": "s"} | fields for fields in ({"sku": "a"}, {"item_id": "b"}, {"sku": "c"}))
    assert get_item_ids(await copy_events(deployment)) == ["b"]
    for mapping in SKU_MAPPING, EventMapping(), SKU_MAPPING:
        assert get_item_ids(await copy_events(deployment, mapping=mapping)) == ["a", "b", "c"]


async def test_unreadable_records_are_counted_until_read(deployment, caplog):
    deployment.send_events(
        [{"session_id": "s", "sku": "a"}, {"session_id": "s", "sku": "b"}, {"session_id": "invalid"}]
    )
    assert (await copy_events(deployment)).state.unreadable_count == 3
    assert "Skipped 3 unreadable records" in caplog.text
    state = (await copy_events(deployment, mapping=SKU_MAPPING)).state
    assert (state.unreadable_count, state.lost_count) == (1, 0)


async def test_invalid_record_neither_blocks_copy_nor_is_read_again(deployment):
    deployment.send_events([{"session_id": "invalid"}, {"session_id": "s", "item_id": "a"}])
    history = await copy_events(deployment)
    assert get_item_ids(history) == ["a"]
    assert (await copy_events(deployment)).state == history.state


async def test_records_skipped_in_other_format_are_copied_in_batches(deployment, monkeypatch):
    monkeypatch.setattr(history_batches, "MAX_BATCH_EVENTS", 1)
    producer, item_ids = deployment.create_producer(), [f"{index:03}" for index in range(60)]
    for item_id in item_ids:
        record = {"session_id": "s", "item_id": item_id, "padding": "x" * 100_000}
        producer.produce(f"{deployment.prefix}.events", msgspec.msgpack.encode(record))
    assert producer.flush(60) == 0
    first_state = (await copy_events(deployment)).state
    assert first_state.unreadable_count == 60
    history = await copy_events(deployment, format="msgpack")
    assert (get_item_ids(history), history.state.unreadable_count, history.state.lost_count) == (item_ids, 0, 0)
    assert history.state.entry_number > first_state.entry_number + 1


async def test_ignored_events_are_copied_once_no_longer_ignored(deployment):
    lines = [{"sku": "b", "action": "view"}, {"sku": "c", "action": "cart"}]
    deployment.send_events(
        [{"session_id": "s", "item_id": "a", "event_type": "cart"}, {"session_id": "s", "lines": lines}]
    )
    fields = {"item_id": "lines[].sku", "event_type": "lines[].action"}
    history = await copy_events(deployment, mapping=EventMapping(fields=fields, ignore=["cart"]))
    assert (get_item_ids(history), history.state.ignored_count) == (["b"], 2)
    history = await copy_events(deployment, mapping=EventMapping(fields=fields))
    assert (get_item_ids(history), history.state.ignored_count) == (["a", "b", "c"], 0)


async def test_ignored_events_stay_ignored_without_reread_ignored(deployment):
    deployment.send_events({"session_id": "s", "item_id": name, "event_type": name} for name in ("view", "ping"))
    history = await copy_events(deployment, mapping=EventMapping(ignore=["ping"]))
    await copy_to_history(history, make_settings(deployment), reread_ignored=False)
    assert (get_item_ids(history), history.state.ignored_count) == (["view"], 1)


async def test_events_decoded_without_mapping_are_replaced(deployment):
    fields = {"session_id": "s", "item_id": "a", "customer": "u"}
    deployment.send_events(fields | {"event_type": event_type} for event_type in ("view", "ping"))
    await copy_events(deployment)
    history = await copy_events(deployment, mapping=EventMapping(fields={"user_id": "customer"}, ignore=["ping"]))
    assert history.read_stored_events().select("user_id", "event_type").rows() == [("u", "view")]


async def test_skipped_records_of_erased_user_are_neither_stored_nor_copied_later(deployment):
    deployment.send_events({"user_id": user_id, "sku": f"item of {user_id}"} for user_id in ("erased", "other"))
    erase_ids(await copy_events(deployment), ["erased"])
    assert not [path for path in Path(deployment.store).rglob("*") if path.is_file() and b"erased" in path.read_bytes()]
    assert get_item_ids(await copy_events(deployment, mapping=SKU_MAPPING)) == ["item of other"]


async def test_skipped_records_that_kafka_deletes_are_counted_as_lost(deployment):
    deployment.send_events({"session_id": "s", "sku": item_id} for item_id in "abc")
    await copy_events(deployment)
    delete_records(deployment, 2)
    history = await copy_events(deployment, mapping=SKU_MAPPING)
    assert (get_item_ids(history), history.state.lost_count, history.state.unreadable_count) == (["c"], 2, 0)


async def test_records_deleted_before_first_copy_are_counted_as_lost(deployment):
    deployment.send_events({"session_id": "s", "item_id": item_id} for item_id in "abc")
    delete_records(deployment, 2)
    assert [(await copy_events(deployment)).state.lost_count for _ in range(2)] == [2, 2]


async def test_imported_and_sent_file_counts_once(deployment, tmp_path):
    rows = [
        {"session_id": "s", "item_id": "a", "timestamp": 1_700_000_000_001 + 1237 * index, "device": device}
        for index, device in enumerate(["phone", None] * 50)
    ]
    import_file(open_history(deployment.store), file := write_event_file(tmp_path / "events.csv", rows))
    await send_events(iter_event_records(file.read_events()), make_settings(deployment))
    deployment.send_events({"session_id": "s", "item_id": "a", "timestamp": row["timestamp"]} for row in rows[1::2])
    assert (await copy_events(deployment)).read_events().height == 100


async def test_undated_events_from_file_do_not_restore_erased_user(deployment):
    erase_ids(open_history(deployment.store), ["erased"])
    events = ({"user_id": user_id, "item_id": user_id} for user_id in ("erased", "other"))
    deployment.send_events(events, headers=[("nextpick-undated", b"1")], timestamp=int(time.time() * 1000) + 1)
    assert (await copy_events(deployment)).read_events().select("user_id", "timestamp").rows() == [("other", None)]


@pytest.mark.parametrize("has_zero_id", [False, True])
async def test_broker_that_gains_or_loses_topic_ids_does_not_repeat_events(deployment, monkeypatch, has_zero_id):
    async def describe_topics_without_ids(client, names):
        return {
            name: info._replace(topic_id_hash=crc32(bytes(16) if has_zero_id else name.encode()) >> 1)
            for name, info in (await describe_topics(client, names)).items()
        }

    for item_id, implementation in zip("abcd", [describe_topics_without_ids, describe_topics] * 2, strict=True):
        deployment.send_events([{"session_id": "s", "item_id": item_id}])
        monkeypatch.setattr(history_sink, "describe_topics", implementation)
        history = await copy_events(deployment)
    assert get_item_ids(history) == list("abcd")

"""The path of a batch across partitions and feeds."""

import json

import pytest
from aiokafka import TopicPartition

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.records.events import MAX_ITEMS_PER_RECORD, Event
from nextpick.releases.rollouts import CanaryConfig
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.release_loader import ActiveReleases
from nextpick.streams.kafka.topics import compute_partition
from nextpick.streams.worker.batches import ITEM_INDEX_BITS, Envelope, make_source_id
from nextpick.streams.worker.repartition import encode_forwarded
from tests.support.processor_harness import ProcessorHarness, convert_to_consumer_records, make_consumer_record

SETTINGS = Settings(feeds={"by_session": Feed(("gru",)), "by_user": Feed(("gru",), based_on="user")})
USER_COUNT = 20


def make_event_records(item_id, first_offset=0):
    """Return one record for each user, who has a session of the same number."""
    events = ({"session_id": f"s{n}", "user_id": f"u{n}", "item_id": item_id} for n in range(USER_COUNT))
    return [
        make_consumer_record(offset, json.dumps(event).encode()) for offset, event in enumerate(events, first_offset)
    ]


def process_forwarded_records(worker, partition=0):
    records = convert_to_consumer_records(worker.producer.pop_records(worker.topics.forwarded, partition))
    worker.process_records(worker.topics.forwarded, records, partition)


def test_item_index_fits_in_event_offset():
    assert MAX_ITEMS_PER_RECORD <= 1 << ITEM_INDEX_BITS


def test_new_sessions_in_several_partitions_of_one_batch_reach_their_own_partitions():
    worker = ProcessorHarness(SETTINGS, partition_count=2)
    worker.processor.process_batch({TopicPartition(worker.topics.events, n): make_event_records(n) for n in range(2)})
    for partition in range(2):
        session_ids = [f"s{n}" for n in range(USER_COUNT) if compute_partition(f"s{n}", 2) == partition]
        responses = worker.pop_responses(partition=partition)
        actual = [(response["session_id"], response["session_length"]) for response in responses]
        assert sorted(actual) == sorted((session_id, length) for session_id in session_ids for length in (1, 2))
        assert set(worker.table.get_partition(partition).sessions) == set(session_ids)


def test_events_of_another_workers_partition_are_forwarded_to_it():
    first_worker, second_worker = (ProcessorHarness(Settings(), partition_count=2) for _ in range(2))
    first_worker.table.release_partitions({0})
    first_worker.process_records(first_worker.topics.events, make_event_records("a"))
    records = convert_to_consumer_records(first_worker.producer.pop_records(first_worker.topics.forwarded, 1))
    second_worker.process_records(second_worker.topics.forwarded, records, partition=1)
    for partition, worker in enumerate([first_worker, second_worker]):
        expected = [f"s{n}" for n in range(USER_COUNT) if compute_partition(f"s{n}", 2) == partition]
        assert [response["session_id"] for response in worker.pop_responses(partition=partition)] == expected


@pytest.mark.parametrize("record_times", [[[1, 3, 5], [2, 4, 6]], [[5, 3, 1], [2, 4, 6]]])
def test_sources_are_merged_by_record_time_and_keep_their_offset_order(record_times):
    worker, batch = ProcessorHarness(Settings(), partition_count=2), {}
    for partition, item_ids in enumerate(["abc", "def"]):
        values = (json.dumps({"session_id": "s", "item_id": each, "event_id": each}).encode() for each in item_ids)
        batch[TopicPartition(worker.topics.events, partition)] = [
            make_consumer_record(offset, value, record_time=record_times[partition][offset])
            for offset, value in enumerate(values)
        ]
    worker.processor.process_batch(batch)
    responses = worker.pop_responses(partition=compute_partition("s", 2))
    assert "".join(response["event_id"] for response in responses) == "adbecf"


def test_forwarded_record_with_offset_conflict_becomes_dead_letter():
    worker = ProcessorHarness(SETTINGS, partition_count=2)
    records = []
    for offset, record_time in (0, 1.0), (0, 2.0), (1, 3.0):
        envelope = Envelope(offset << ITEM_INDEX_BITS, record_time, Event("a", "view", record_time, session_id="s"))
        records += encode_forwarded([envelope], make_source_id(1, partition=1))
    worker.process_records(worker.topics.forwarded, convert_to_consumer_records(records))
    [(_, value, _)] = worker.producer.pop_records(worker.topics.dead_letters)
    assert (None, value, None) == records[1]
    responses = worker.pop_responses(partition=compute_partition("s", 2))
    assert [response["session_length"] for response in responses] == [1, 2]


@pytest.mark.parametrize("feed", ["next", "by_session", "by_user"])
async def test_canary_assignment_survives_restart(ascending_release, descending_release, feed):
    def start_worker(changelog=()):
        worker = ProcessorHarness(SETTINGS, changelog)
        releases = (LoadedRelease(release, SETTINGS) for release in (ascending_release, descending_release))
        worker.routers[feed].install_releases(ActiveReleases(*releases, canary_config=CanaryConfig(1, 50, 0)))
        return worker

    def get_release_by_user(worker, records):
        worker.process_records(worker.topics.events, records)
        process_forwarded_records(worker)
        return {response["user_id"]: response["release"] for response in worker.pop_responses(feed)}

    worker = start_worker()
    expected = get_release_by_user(worker, make_event_records("item-1"))
    assert set(expected.values()) == {ascending_release.manifest.id, descending_release.manifest.id}
    restarted_worker = start_worker(await worker.write_checkpoint())
    assert get_release_by_user(restarted_worker, make_event_records("item-2", USER_COUNT)) == expected

"""Purchases and negative events reach a user's other sessions, partitions, feeds and workers."""

import json

import pytest
from aiokafka import TopicPartition

from nextpick.config.feeds import Feed
from nextpick.config.settings import Settings
from nextpick.streams.kafka.topics import compute_partition
from tests.support.processor_harness import ProcessorHarness, convert_to_consumer_records, make_consumer_record

START_TIME, DAY_SECONDS = 1_700_000_000, 86400
# With no release, a list holds the trending items, and these sessions make `bought` one of them.
TRENDING_EVENTS = [{"session_id": f"other{number}", "item_id": "bought"} for number in range(3)]
PURCHASE = {"session_id": "laptop", "user_id": "u", "item_id": "bought", "event_type": "purchase"}
NEXT_VIEW = {"session_id": "phone", "user_id": "u", "item_id": "viewed"}


def make_records(events, first_offset=0):
    values = (json.dumps({"timestamp": START_TIME + offset} | event).encode() for offset, event in enumerate(events))
    return [make_consumer_record(offset, value) for offset, value in enumerate(values, first_offset)]


def process_events(events, worker=None, feed="next", **settings):
    """Process `events` as one batch, and return whether the list for each has the item `bought`."""
    worker = worker or ProcessorHarness(Settings(**settings))
    worker.process_records(worker.topics.events, make_records([*TRENDING_EVENTS, *events]))
    forwarded = convert_to_consumer_records(worker.producer.pop_records(worker.topics.forwarded))
    worker.process_records(worker.topics.forwarded, forwarded)
    return ["bought" in response["items"] for response in worker.pop_responses(feed)[len(TRENDING_EVENTS) :]]


@pytest.mark.parametrize("event_type", ["purchase", "Order Completed", "dislike", "refund"])
def test_item_is_withheld_from_first_answer_of_next_session(event_type):
    events = [NEXT_VIEW | {"session_id": "earlier"}, PURCHASE | {"event_type": event_type}, NEXT_VIEW]
    assert process_events(events) == [True, False, False]


@pytest.mark.parametrize("cart_user_id", ["u", None], ids=["logged in", "before the login"])
def test_cart_event_cancels_removal_from_earlier_session(cart_user_id):
    cart_event = NEXT_VIEW | {"item_id": "bought", "event_type": "add_to_cart", "user_id": cart_user_id}
    assert process_events([PURCHASE | {"event_type": "remove_from_cart"}, cart_event, NEXT_VIEW])[-1]


@pytest.mark.parametrize(("cart_item_id", "is_cancelled"), [("sibling", True), ("unrelated", False)])
@pytest.mark.parametrize("session_id", ["laptop", "tablet"])
def test_cart_event_cancels_removal_of_sibling(session_id, cart_item_id, is_cancelled):
    worker = ProcessorHarness(Settings())
    for item_id, group_id in {"bought": "g", "sibling": "g", "unrelated": "h"}.items():
        worker.routers["next"].get_pipeline().catalogue.topic.put_item({"item_id": item_id, "group_id": group_id})
    cart_event = PURCHASE | {"session_id": session_id, "item_id": cart_item_id, "event_type": "add_to_cart"}
    events = [PURCHASE | {"event_type": "remove_from_cart"}, cart_event, NEXT_VIEW]
    assert process_events(events, worker)[-1] == is_cancelled


def test_purchase_is_not_withheld_from_other_user():
    assert process_events([PURCHASE, NEXT_VIEW | {"user_id": "other"}])[-1]


def test_purchase_is_withheld_from_anonymous_event_of_logged_in_session():
    assert not process_events([PURCHASE, NEXT_VIEW, NEXT_VIEW | {"user_id": None}])[-1]


@pytest.mark.parametrize("based_on", ["session", "user"])
def test_purchase_is_withheld_in_other_feed(based_on):
    assert not process_events([PURCHASE, NEXT_VIEW], feed="mine", feeds={"mine": Feed(("gru",), based_on=based_on)})[-1]


def test_anonymous_purchase_is_withheld_after_login_to_its_session():
    events = [PURCHASE | {"user_id": None}, NEXT_VIEW | {"session_id": "laptop"}, NEXT_VIEW]
    assert not process_events(events)[-1]


def test_anonymous_purchase_is_withheld_after_login_to_long_session():
    views = [{"session_id": "laptop", "item_id": "viewed"}] * 50
    events = [PURCHASE | {"user_id": None}, *views, NEXT_VIEW | {"session_id": "laptop"}, NEXT_VIEW]
    assert not process_events(events)[-1]


def test_passive_first_event_of_next_session_is_answered_without_purchase():
    assert not process_events([PURCHASE, NEXT_VIEW | {"event_type": "impression"}])[-1]


def test_second_account_on_device_inherits_no_purchase():
    second_account = NEXT_VIEW | {"user_id": "other"}
    assert process_events([PURCHASE, second_account | {"session_id": "laptop"}, second_account])[-1]


def test_cooldown_ends_by_event_time():
    views = [NEXT_VIEW | {"timestamp": START_TIME + days * DAY_SECONDS} for days in (29, 31)]
    assert process_events([PURCHASE, *views])[1:] == [False, True]


@pytest.mark.parametrize("settings", [{"exclude": "none"}, {"purchase_cooldown": 0}])
def test_setting_turns_withholding_off(settings):
    assert process_events([PURCHASE, NEXT_VIEW], **settings)[-1]


def test_purchase_on_later_partition_of_same_batch_is_withheld():
    worker = ProcessorHarness(Settings(), partition_count=2)
    session_ids = {compute_partition(f"s{number}", 2): f"s{number}" for number in range(20)}
    events = [NEXT_VIEW | {"timestamp": START_TIME + 1}, PURCHASE]
    records = [make_records([event | {"session_id": session_ids[index]}]) for index, event in enumerate(events)]
    worker.processor.process_batch({TopicPartition(worker.topics.events, index): records[index] for index in range(2)})
    assert "bought" not in worker.pop_responses()[0]["items"]


def test_forwarded_purchase_is_withheld_before_it_reaches_its_session():
    worker = ProcessorHarness(Settings(), partition_count=2)
    worker.table.release_partitions({0})
    session_ids = {compute_partition(f"s{number}", 2): f"s{number}" for number in range(20)}
    trending = [{"session_id": f"other{number}", "item_id": "bought"} for number in range(20)]
    view, purchase = NEXT_VIEW | {"session_id": session_ids[0]}, PURCHASE | {"session_id": session_ids[1]}
    worker.process_records(worker.topics.events, make_records([*trending, view, purchase, view]))
    assert ["bought" in response["items"] for response in worker.pop_responses()[-2:]] == [True, False]


def test_other_worker_withholds_purchase_from_topic():
    first_worker, second_worker = ProcessorHarness(Settings()), ProcessorHarness(Settings())
    process_events([PURCHASE], first_worker)
    for key, value, _ in first_worker.producer.pop_records(first_worker.topics.withheld):
        second_worker.processor.withholding.restore_record(key, value)
    assert process_events([NEXT_VIEW], second_worker) == [False]


async def test_purchase_is_acknowledged_before_its_session_is_stored():
    process_events([PURCHASE], worker := ProcessorHarness(Settings()))
    await worker.write_checkpoint()
    calls = worker.producer.calls
    assert calls.index(worker.topics.withheld) < calls.index("flush") < calls.index(worker.topics.sessions)


def test_views_and_anonymous_purchases_write_nothing():
    process_events([NEXT_VIEW, PURCHASE | {"user_id": None}], worker := ProcessorHarness(Settings()))
    assert worker.topics.withheld not in worker.producer.calls


@pytest.mark.parametrize(("key", "value"), [(None, b""), (b"\0text", None), (b"\x94\xa1u\xa1\xff", b"\x92\x01\x01")])
def test_invalid_record_is_skipped(key, value):
    (worker := ProcessorHarness(Settings())).processor.withholding.restore_record(key, value)
    assert worker.table.withheld_items.list_user_ids() == []

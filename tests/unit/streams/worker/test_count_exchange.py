"""Workers exchange their counts and weights as records, here passed from one processor to another."""

import json

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.config.settings import Settings
from nextpick.records.events import MAX_ID_LENGTH
from nextpick.serving.online.observations import CONTEXT_LENGTH, Observation
from nextpick.streams.worker.count_messages import (
    MAX_MESSAGE_BYTES,
    decode_message,
    encode_observations,
    encode_weights,
)
from tests.support.processor_harness import ProcessorHarness, convert_to_consumer_records, make_consumer_record
from tests.support.synthetic_events import START_TIME

VALID_MESSAGE = next(encode_observations([Observation(START_TIME, ["valid"], 1)]))


def send_events(worker, item_ids, **fields):
    """Start a session with each of `item_ids`."""
    records = []
    for offset, item_id in enumerate(item_ids):
        event = {"session_id": f"session-{item_ids}-{offset}", "item_id": item_id, "timestamp": START_TIME} | fields
        records.append(make_consumer_record(offset, json.dumps(event).encode()))
    worker.process_records(worker.topics.events, records)


def pop_messages(worker):
    worker.processor.count_exchange.publish_messages()
    return convert_to_consumer_records(worker.producer.pop_records(worker.topics.counts))


def train_ranker(worker, weight):
    model = worker.routers["next"].ranker_model
    model.network.weights.fill(weight)
    model.case_count += 5000
    return model


@pytest.fixture
def workers():
    return ProcessorHarness(Settings()), ProcessorHarness(Settings())


def test_workers_agree_on_trending_items(workers):
    send_events(workers[0], "aab")
    send_events(workers[1], "bbbcc", context={"market": "de"})
    records = pop_messages(workers[0]) + pop_messages(workers[1])
    for worker in workers:
        worker.processor.count_exchange.apply_records(records)
        assert worker.counts.observation_count == 8
        assert worker.counts.get_ranking() == [("b", 0.5), ("a", 0.25), ("c", 0.25)]
        assert dict(worker.counts.get_ranking("de")) == pytest.approx({"b": 0.6, "c": 0.4, "a": 0})


def test_messages_hold_no_user_or_session_id(workers):
    send_events(workers[0], ["item"], user_id="user-7")
    [record] = pop_messages(workers[0])
    assert b"item" in record.value and b"session-" not in record.value and b"user-" not in record.value


def test_idle_worker_publishes_nothing(workers):
    assert pop_messages(workers[0]) == []


def test_running_workers_average_their_weights(workers):
    models = [train_ranker(worker, weight) for worker, weight in zip(workers, (1, 3), strict=True)]
    records = pop_messages(workers[0]) + pop_messages(workers[1])
    for worker, model in zip(workers, models, strict=True):
        worker.processor.count_exchange.apply_records(records)
        assert np.allclose(model.network.weights, 2)


def test_starting_worker_adopts_newest_weights(workers):
    records = []
    for weight in 1, 3:
        train_ranker(workers[0], weight)
        records += pop_messages(workers[0])
    workers[1].processor.count_exchange.apply_records(records, is_tail=True)
    assert np.allclose(workers[1].routers["next"].ranker_model.network.weights, 3)


def test_worker_without_ranker_ignores_weights(workers):
    train_ranker(workers[0], 1)
    worker = ProcessorHarness(Settings(online_ranker=False))
    worker.processor.count_exchange.apply_records(pop_messages(workers[0]))
    assert worker.metrics.registry.get_sample_value("nextpick_invalid_count_messages_total") == 0


@pytest.mark.parametrize(
    "value",
    [
        None,
        b'{"item_id": "a"}',
        VALID_MESSAGE[:-3],
        msgspec.msgpack.encode([2, [[START_TIME, ["a"], 1]]]),
        msgspec.msgpack.encode([1, [[float("nan"), ["a"], 1]]]),
        msgspec.msgpack.encode([1, [[START_TIME, [], 1]]]),
        msgspec.msgpack.encode([1, [[START_TIME, ["a"], 1]] * 3000]),
        b"\x94\x01\x90\x80" + b"\x91" * 30_000,
        encode_weights("next", b"corrupt"),
    ],
    ids=["null", "json", "truncated", "newer format", "nan", "no item", "too large", "nested", "weights"],
)
def test_invalid_message_is_counted_and_skipped(workers, value):
    worker = workers[0]
    worker.processor.count_exchange.apply_records([make_consumer_record(0, each) for each in (value, VALID_MESSAGE)])
    assert worker.metrics.registry.get_sample_value("nextpick_invalid_count_messages_total") == 1
    assert worker.counts.get_ranking() == [("valid", 1)]


def test_message_in_format_1_is_read():
    value = b"\x93\x01\x91\x94\xcb\x41\xd9\x54\xfc\x40\x00\x00\x00\x92\xa1b\xa1a\x07\xa2de\x80"
    assert decode_message(value).observations == [Observation(1_700_000_000, ["b", "a"], 7, "de")]


@given(st.lists(st.tuples(st.sampled_from([1, 20, MAX_ID_LENGTH]), st.integers(1, 300)), max_size=3))
def test_observations_are_split_in_order_into_bounded_messages(runs):
    observations = [
        Observation(START_TIME, ["\N{TENT}" * id_length] * (1 + CONTEXT_LENGTH), tag)
        for id_length, count in runs
        for tag in range(1, count + 1)
    ]
    messages = list(encode_observations(observations))
    assert all(len(message) <= MAX_MESSAGE_BYTES for message in messages)
    assert [each for message in messages for each in decode_message(message).observations] == observations

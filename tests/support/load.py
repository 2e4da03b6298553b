"""Open-loop load: events are sent on schedule, whether or not earlier ones have been answered."""

import gc
import random
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count, cycle
from typing import Any, NamedTuple

import msgspec
import numpy as np

from tests.support.deployment import JAVA_PARTITIONER, Deployment

DRAIN_TIMEOUT_SECONDS = 60

type Sessions = list[list[str]]  # the item ids of each session, oldest first


class RecommendationRecord(msgspec.Struct, gc=False):
    """A record of the recommendations topic. Its lists stay undecoded, which keeps the load generator cheap."""

    event_id: str
    id: str | None = None
    session_id: str | None = None
    session_length: int = 0
    release: str | None = None
    model: str = ""
    items: msgspec.Raw = msgspec.Raw(b"[]")
    scores: msgspec.Raw = msgspec.Raw(b"[]")


decode_recommendation = msgspec.json.Decoder(RecommendationRecord).decode


class SentEvent(NamedTuple):
    due_time: float
    event: dict[str, Any]


class ReceivedRecord(NamedTuple):
    arrival_time: float
    record: RecommendationRecord


class LatencyPercentiles(NamedTuple):
    p50_ms: float
    p99_ms: float


@dataclass
class LoadTrace:
    """Times are from `time.monotonic()`. Latency counts from an event's due time, to avoid coordinated omission."""

    sent: dict[str, SentEvent] = field(default_factory=dict)  # by event id
    received: list[ReceivedRecord] = field(default_factory=list)

    def get_latency_percentiles(self, start_time: float = 0, end_time: float = np.inf) -> LatencyPercentiles:
        """Return the latency of the events that were due from `start_time` until `end_time`."""
        times = [(self.sent[record.event_id].due_time, arrival_time) for arrival_time, record in self.received]
        latencies = [arrival_time - due_time for due_time, arrival_time in times if start_time <= due_time < end_time]
        return LatencyPercentiles(*(np.percentile(latencies, [50, 99]) * 1000).tolist())

    def count_violations(self) -> dict[str, int]:
        """Compare the received records with a sequential replay of the sent events."""
        session_lengths: Counter[str] = Counter()
        expected_lengths = {}
        for event_id, (_, event) in self.sent.items():
            session_lengths[event["session_id"]] += 1
            expected_lengths[event_id] = session_lengths[event["session_id"]]
        records = [record for _, record in self.received]
        answered_ids = {record.event_id for record in records}
        return {
            "unanswered": len(expected_lengths.keys() - answered_ids),
            "wrong session": sum(record.session_length != expected_lengths[record.event_id] for record in records),
            "two ids": len({record.id for record in records}) - len(answered_ids),
        }


def generate_traffic(
    sessions: Sessions, concurrent_session_count: int = 2000, session_prefix: str = "s"
) -> Iterator[dict[str, Any]]:
    """Yield the events of `sessions` endlessly, under new ids, with the open sessions interleaved at random."""
    rng, session_numbers, source = random.Random(0), count(), cycle(sessions)
    open_sessions: list[tuple[str, list[str]]] = [("", [])] * concurrent_session_count
    for event_number in count():
        session_id, remaining_items = open_sessions[index := rng.randrange(concurrent_session_count)]
        if not remaining_items:
            session_id, remaining_items = f"{session_prefix}{next(session_numbers)}", next(source)[::-1]
            open_sessions[index] = session_id, remaining_items
        event_id = f"{session_prefix}-{event_number}"
        yield {"session_id": session_id, "item_id": remaining_items.pop(), "event_id": event_id}


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """A full collection pauses this process for 200 ms, which would count as the service's latency."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@disable_garbage_collection()
def run_load(
    deployment: Deployment,
    events: Iterator[dict[str, Any]],
    events_per_second: float,
    duration_seconds: float,
    partitioner: str = JAVA_PARTITIONER,
    should_continue: Callable[[], bool] = lambda: True,
) -> LoadTrace:
    """Send `events` for `duration_seconds` or until `should_continue` is false, then wait for the pending records."""
    producer, consumer = deployment.create_producer(partitioner, **{"linger.ms": 0}), deployment.create_consumer()
    producer.list_topics(f"{deployment.prefix}.events", 30)
    trace, pending_ids = LoadTrace(), set()
    start_time = last_due_time = time.monotonic()
    while True:
        is_sending = len(trace.sent) < events_per_second * duration_seconds and should_continue()
        if not is_sending and (not pending_ids or time.monotonic() >= last_due_time + DRAIN_TIMEOUT_SECONDS):
            return trace
        while is_sending and (due_time := start_time + len(trace.sent) / events_per_second) <= time.monotonic():
            event, last_due_time = next(events), due_time
            deployment.produce_event(producer, event)
            trace.sent[event["event_id"]] = SentEvent(due_time, event)
            pending_ids.add(event["event_id"])
        producer.poll(0)
        message = consumer.poll(0.001)
        while message:
            if (record := decode_recommendation(message.value())).event_id in trace.sent:
                trace.received.append(ReceivedRecord(time.monotonic(), record))
                pending_ids.discard(record.event_id)
            message = consumer.poll(0)

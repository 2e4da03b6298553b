"""Every record that the worker writes can be truncated to fit, and stays readable."""

import json

import msgspec
import pytest

from nextpick.config.settings import Settings
from nextpick.records.events import MAX_CONTEXT_LENGTH, MAX_ID_LENGTH, Event
from nextpick.sessions.session import MAX_SESSION_EVENTS, Interaction
from nextpick.sessions.sessionizer import ProfileUpdate
from nextpick.sessions.store import StoredSession
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.batches import Envelope
from nextpick.streams.worker.changelog import PartitionState
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.repartition import decode_forwarded, encode_forwarded
from nextpick.streams.worker.truncation import MIN_TRUNCATED_BYTES, RecordTruncator

TOPICS = Topics.from_settings(Settings())
LONGEST_ID = "\U0001f600" * MAX_ID_LENGTH
LONGEST_CONTEXT = '{"a":"%s"}' % ("\U0001f600" * (MAX_CONTEXT_LENGTH - 8))


def build_largest_interaction(timestamp):
    return Interaction(LONGEST_ID, LONGEST_ID, timestamp, LONGEST_CONTEXT, LONGEST_ID)


@pytest.fixture
def largest_session():
    session = StoredSession(user_id=LONGEST_ID)
    for timestamp in range(MAX_SESSION_EVENTS):
        session.add_interaction(build_largest_interaction(float(timestamp)))
    return session


def truncate_fully(topic, record):
    """Return the key and the value of `record` once it cannot be truncated further."""
    truncator = RecordTruncator(TOPICS, WorkerMetrics())
    while truncated := truncator.truncate_record(topic, record):
        record = truncated
    key, value, _ = record
    assert len(key or b"") + len(value) <= MIN_TRUNCATED_BYTES
    return key, value


def test_changelog_record_keeps_newest_interactions(largest_session):
    state = PartitionState()
    state.begin_epoch([0], 1)
    state.applied_offsets[0] = 1
    state.sessions[LONGEST_ID] = state.dirty_sessions[LONGEST_ID] = largest_session
    _, record, _ = state.create_checkpoint(100, 100)
    (restored := PartitionState()).restore_records([truncate_fully(TOPICS.sessions, record)])
    session = restored.sessions[LONGEST_ID]
    assert (session.get_interactions(), session.length) == (largest_session.get_interactions()[-2:], MAX_SESSION_EVENTS)


def test_profile_update_keeps_newest_interaction(largest_session):
    event = Event(LONGEST_ID, LONGEST_ID, 39.0, LONGEST_CONTEXT, LONGEST_ID, LONGEST_ID, LONGEST_ID)
    update = ProfileUpdate(event, largest_session.packed, MAX_SESSION_EVENTS, MAX_SESSION_EVENTS, True)
    [record] = encode_forwarded([Envelope(0, 1.0, update)], source_id=0, sender=0)
    _, value = truncate_fully(TOPICS.forwarded, record)
    [envelope] = decode_forwarded(value, 0, 1).profile_updates
    assert envelope.payload.event == event
    assert envelope.payload.packed == msgspec.msgpack.encode(build_largest_interaction(39.0))


def test_recommendation_keeps_highest_ranked_items():
    items = [f"{rank}{LONGEST_ID}" for rank in range(500)]
    value = msgspec.json.encode({"id": "a", "items": items, "scores": list(range(500, 0, -1))})
    _, truncated = truncate_fully(TOPICS.get_feed_topic("for_you"), (b"key", value, None))
    assert json.loads(truncated) == {"id": "a", "items": items[:7], "scores": list(range(500, 493, -1))}


def test_small_record_is_not_truncated_for_misconfigured_topic():
    record = b"key", msgspec.json.encode({"items": ["a", "b"], "scores": [2, 1]}), None
    assert RecordTruncator(TOPICS, WorkerMetrics()).truncate_record(TOPICS.recommendations, record) is None

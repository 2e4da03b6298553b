"""`sessionize` must give the same sessions as the worker's `Sessionizer`."""

import random
from collections import defaultdict

import msgspec
import polars as pl
import pytest

from nextpick.data.event_files import EVENT_FRAME_SCHEMA
from nextpick.data.sequences import sessionize
from nextpick.records.events import Event
from nextpick.sessions.session import Session
from nextpick.sessions.sessionizer import Sessionizer

SESSION_TIMEOUT = 100
TIME_GAPS = 0, 0, 1, 5, 20, SESSION_TIMEOUT - 1, SESSION_TIMEOUT, SESSION_TIMEOUT + 1


def generate_events(seed, user_ids, event_count=300):
    """Return events in timestamp order, with ties, timeouts, logins, account changes and redelivered duplicates."""
    rng, events, timestamp = random.Random(seed), [], 1_798_884_000.0
    for index in range(event_count):
        timestamp += rng.choice(TIME_GAPS) if rng.random() < 0.4 else 0
        user_id = rng.choice(user_ids)
        session_id = rng.choice(["a", "b", None] if user_id else ["a", "b"])
        event_id = rng.choice([f"e{index}", None])
        events.append(Event(f"i{index}", "view", timestamp, None, event_id, session_id, user_id))
        if rng.random() < 0.2:
            events.append(rng.choice([event for event in events[-4:] if event.timestamp == timestamp]))
    return events


def sessionize_incrementally(events):
    """Return the item ids of each session, in the order in which the sessions start."""
    sessionizer, states = Sessionizer(SESSION_TIMEOUT), defaultdict(Session)
    sessions, open_sessions = [], {}
    for event in events:
        if update := sessionizer.apply_event(event, states[event.session_key], now=event.timestamp):
            if update.session_length == 1:
                sessions.append([])
                open_sessions[event.session_key] = sessions[-1]
            open_sessions[event.session_key].append(event.item_id)
    return sessions


@pytest.mark.parametrize("user_ids", [[None], [None, None, "a", "a", "a", "u"]], ids=["anonymous", "accounts"])
@pytest.mark.parametrize("seed", range(20))
def test_sessionize_matches_sessionizer(seed, user_ids):
    events = generate_events(seed, user_ids)
    rows = [(*msgspec.structs.astuple(event), event.timestamp) for event in events]
    sessions = sessionize(pl.DataFrame(rows, EVENT_FRAME_SCHEMA, orient="row"), SESSION_TIMEOUT)
    item_ids = sessions.group_by("session").agg("item_id").sort("session")["item_id"].to_list()
    assert item_ids == sessionize_incrementally(events)
    assert 1 < len(item_ids) < sessions.height < len(events)

import random
import time
from collections import Counter
from itertools import count

import pytest

from nextpick.records.events import Event
from nextpick.serving.online.count_tables import COVISITS, LONG, RECENT, TRANSITIONS
from nextpick.serving.online.counts import ID_BYTES_PER_SLOT, MAX_MARKETS, OnlineCounts
from nextpick.serving.online.observations import (
    MAX_OBSERVATION_BURST,
    MAX_OBSERVATIONS_PER_SECOND,
    Observation,
    ObservationSampler,
)
from nextpick.sessions.session import Session
from nextpick.sessions.sessionizer import MAX_TRENDING_EVENTS, Sessionizer

START, HOUR = 1.7e9, 3600
_tags = count()


def observe(counts, *item_ids, timestamp=START, visitor_count=1, market=None):
    """Add the path `item_ids`, newest first, from `visitor_count` distinct visitors."""
    tags = [1 + next(_tags) % 0xFFFF for _ in range(visitor_count)]
    counts.add_observations([Observation(timestamp, list(item_ids), tag, market) for tag in tags])


def read_pair_counts(counts, item_id, kind):
    slot = counts.slots[item_id]
    pairs = zip(
        counts.tables.successors[slot], counts.tables.pair_counts[slot, kind] / counts.scales[LONG], strict=True
    )
    return {counts.item_ids[successor]: pytest.approx(value, rel=1e-3) for successor, value in pairs if successor > 0}


def sample_events(events):
    sessions, sessionizer = {}, Sessionizer(1800)
    updates = [sessionizer.apply_event(e, sessions.setdefault(e.session_id, Session()), time.time()) for e in events]
    return ObservationSampler(lambda interaction: interaction.event_type != "dislike").sample_updates(updates)


def test_popularity_halves_in_two_hours_of_event_time():
    counts = OnlineCounts()
    observe(counts, "old", visitor_count=10)
    observe(counts, "new", visitor_count=15, timestamp=START + 2 * HOUR)
    assert counts.get_ranking() == [("new", pytest.approx(0.75)), ("old", pytest.approx(0.25))]


def test_counts_match_a_plain_count_across_rescaling():
    counts, generator, expected = OnlineCounts(), random.Random(0), Counter()
    end = START + 300 * HOUR
    for timestamp in range(int(START), int(end) + 1, 1800):
        item_id = generator.choice("bcd")
        observe(counts, item_id, "a", timestamp=timestamp, visitor_count=5)
        expected[item_id] += 5 * 0.5 ** ((end - timestamp) / (2 * HOUR))
    assert read_pair_counts(counts, "a", TRANSITIONS) == expected


def test_only_the_previous_item_has_a_transition():
    counts = OnlineCounts()
    observe(counts, "c", "b", "a", visitor_count=3)
    assert read_pair_counts(counts, "b", TRANSITIONS) == {"c": 3}
    assert read_pair_counts(counts, "a", TRANSITIONS) == {"c": 0}
    assert read_pair_counts(counts, "a", COVISITS) == {"c": 3}


@pytest.mark.parametrize("wrong_timestamp", [0.0, START + 1000 * HOUR, 9e10])
def test_one_wrong_clock_does_not_decay_the_counts(wrong_timestamp):
    counts = OnlineCounts()
    observe(counts, "a", visitor_count=50)
    observe(counts, "b", timestamp=wrong_timestamp)
    assert counts.get_ranking()[0] == ("a", pytest.approx(0.99, abs=0.011))


def test_one_session_with_a_wrong_clock_does_not_erase_the_counts():
    counts = OnlineCounts()
    observe(counts, "a", visitor_count=50)
    events = [Event(f"item-{n}", "view", START + 1000 * HOUR + n, session_id="s") for n in range(10)]
    counts.add_observations(sample_events(events))
    assert counts.get_ranking()[0] == ("a", pytest.approx(0.8, abs=0.03))


def test_replay_of_an_older_log_is_counted_once_it_outweighs_the_counts():
    counts = OnlineCounts()
    observe(counts, "live", visitor_count=10)
    for _ in range(30):
        observe(counts, "replayed", visitor_count=10, timestamp=START - 1000 * HOUR)
    assert counts.get_ranking()[0][0] == "replayed"


def test_backfill_between_live_events_changes_nothing():
    counts = OnlineCounts()
    for _ in range(30):
        observe(counts, "live", visitor_count=10)
        observe(counts, "backfilled", visitor_count=90, timestamp=START - 1000 * HOUR)
    assert counts.get_ranking() == [("live", 1)]


def test_backfill_does_not_decay_the_recent_counts():
    counts = OnlineCounts()
    observe(counts, "live", visitor_count=1000)
    observe(counts, "backfilled", visitor_count=900, timestamp=START - 1000 * HOUR)
    assert counts.total_counts[RECENT] == pytest.approx(1000)


def test_one_user_adds_no_more_items_than_one_session():
    events = [Event(f"spam-{n}", "view", START, None, None, f"s{n}", "bot") for n in range(500)]
    assert len(sample_events(events)) == MAX_TRENDING_EVENTS


@pytest.mark.parametrize("character", ["x", "\U0001f600"])
def test_long_ids_are_evicted_before_they_exceed_their_memory_budget(character):
    counts = OnlineCounts(max_items=1024)
    observe(counts, "popular", visitor_count=50)
    for n in range(500):
        observe(counts, f"{n}-{character * 1000}")
    assert sum(len(item_id.encode()) for item_id in counts.item_ids) <= 1024 * ID_BYTES_PER_SLOT
    assert counts.get_ranking()[0][0] == "popular"


def test_one_user_counts_once_however_many_sessions_they_open():
    counts = OnlineCounts()
    events = [Event(item, "view", START + n, None, None, f"s{n}", "bot") for n in range(200) for item in ("a", "spam")]
    counts.add_observations(sample_events(events))
    observe(counts, "b", visitor_count=8)
    assert dict(counts.get_ranking())["spam"] == pytest.approx(0.1, abs=0.005)
    assert read_pair_counts(counts, "a", TRANSITIONS) == {}


def test_eviction_keeps_popular_items_and_drops_stale_successors():
    counts = OnlineCounts(max_items=256)
    observe(counts, "b", "a", visitor_count=50)
    observe(counts, "a", visitor_count=50)
    observe(counts, "rare", "a", visitor_count=2)
    for n in range(2000):
        observe(counts, f"item-{n}", visitor_count=3)
    assert len(counts.item_ids) <= 256
    assert read_pair_counts(counts, "a", TRANSITIONS) == {"b": 50}
    assert all(counts.item_ids[slot] == item_id for item_id, slot in counts.slots.items())


def test_market_ranking_is_followed_by_that_of_all_markets():
    counts = OnlineCounts()
    observe(counts, "a", visitor_count=9, market="us")
    observe(counts, "b", visitor_count=3, market="de")
    assert counts.get_ranking("de") == [("b", 1), ("a", 0)]
    assert counts.get_ranking("fr") == [("a", 0.75), ("b", 0.25)]


def test_invented_markets_do_not_evict_a_busy_one():
    counts = OnlineCounts()
    observe(counts, "b", visitor_count=3, market="de")
    for n in range(3 * MAX_MARKETS):
        observe(counts, "a", market=f"market-{n}")
    assert counts.get_ranking("de")[0] == ("b", 1)


def test_observations_skip_negative_and_repeated_items():
    kinds = [("a", "view"), ("b", "view"), ("b", "dislike"), ("a", "view"), ("c", "view")]
    observations = sample_events([Event(item, kind, START + n, session_id="s") for n, (item, kind) in enumerate(kinds)])
    assert [each.item_ids for each in observations] == [["a"], ["b", "a"], ["c", "a", "a"]]


def test_late_event_follows_the_items_before_its_timestamp():
    times = {"a": 0, "c": 20, "b": 10}
    observations = sample_events([Event(item, "view", START + time, session_id="s") for item, time in times.items()])
    assert observations[-1].item_ids == ["b", "a"]


def test_heavy_traffic_is_sampled():
    sampler, sessionizer, sampled_counts = ObservationSampler(bool), Sessionizer(1800), []
    for second in range(2):
        update = sessionizer.apply_event(Event("a", "view", START + second, session_id="s"), Session(), START)
        sampled_counts.append(len(sampler.sample_updates([update] * 30_000)))
    assert sampled_counts == [MAX_OBSERVATION_BURST, MAX_OBSERVATIONS_PER_SECOND]

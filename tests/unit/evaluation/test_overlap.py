"""`evaluate` refuses test events that are copies of training events, and counts duplicate rows once."""

import random

import polars as pl
import pytest

from nextpick.errors import NextpickError
from nextpick.evaluation.overlap import check_overlap
from nextpick.evaluation.splits import split_events
from tests.support.synthetic_events import build_event_frame, generate_ring_events


def generate_repeat_purchases(seed, events_per_user):
    """Each user draws from ten items of their own, so most rows repeat an earlier one."""
    rng = random.Random(seed)
    users = (user for user in range(200) for _ in range(events_per_user))
    return build_event_frame({"user_id": str(user), "item_id": str(user + rng.randrange(10))} for user in users)


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_training_file_is_refused_as_test_file(has_timestamps):
    events = generate_ring_events(1, has_timestamps=has_timestamps)
    with pytest.raises(NextpickError, match=rf"overlaps .* {events.height} of its {events.height} events \(100.0%\)"):
        check_overlap(events, events)


@pytest.mark.parametrize("has_timestamps", [False, True])
def test_partial_overlap_is_refused_with_its_size(has_timestamps):
    events = generate_ring_events(1, has_timestamps=has_timestamps, item_count=1000)
    with pytest.raises(NextpickError, match=r"50 of its 500 events \(10.0%\)"):
        check_overlap(events.head(1000), events.slice(950, 500))


def test_repeat_purchases_are_accepted():
    check_overlap(generate_repeat_purchases(0, 20), generate_repeat_purchases(1, 5))


def test_copied_repeat_purchases_are_refused():
    events = generate_repeat_purchases(0, 20)
    with pytest.raises(NextpickError, match="overlaps"):
        check_overlap(events, events.group_by("user_id").tail(5))


@pytest.mark.parametrize("seed", range(1, 6))
def test_session_ids_that_restart_in_the_test_file_are_accepted(seed):
    check_overlap(generate_ring_events(1), generate_ring_events(1, seed=seed))


def test_duplicate_test_rows_count_once():
    train, test = (generate_ring_events(1, has_timestamps=True, session_prefix=prefix) for prefix in "ab")
    assert split_events("next", train, pl.concat([test, test]), 1800).test.height == test.height


def test_duplicate_rows_do_not_span_the_cut():
    events = generate_ring_events(1, has_timestamps=True)
    expected, actual = (split_events("next", log, None, 1800) for log in (events, pl.concat([events, events])))
    assert actual.train.equals(expected.train)
    assert actual.test.equals(expected.test)

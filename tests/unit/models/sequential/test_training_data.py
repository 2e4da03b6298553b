"""How events become the training data of sequence models."""

import numpy as np
import pytest

from nextpick.data.sequences import encode_sessions, sessionize
from nextpick.data.splits import split_for_validation
from nextpick.data.vocabulary import build_vocabulary
from nextpick.features.sequence import FIRST_CONTEXT_COLUMN, TIME_GAP_COLUMN, encode_interactions
from nextpick.features.vocabulary import Vocabulary, VocabularyIndex
from nextpick.training.candidate import split_without_gate
from tests.support.synthetic_events import (
    build_event_frame,
    generate_ring_events,
    generate_ring_rows,
    make_training_job,
)


def test_bot_session_is_truncated_before_training():
    rows = [*[{"session_id": "bot", "item_id": "spam"}] * 5000, *generate_ring_rows(1)]
    sessions = split_without_gate(
        make_training_job(["gru"]), sessionize(build_event_frame(rows), 1800)
    ).sessions.collect()
    assert sessions.filter(item_id="spam").height == 100
    assert sessions.height == 100 + generate_ring_events(1).height


@pytest.mark.parametrize(
    ("get_user_id", "get_timestamp", "is_temporal"),
    [
        (lambda session: None, lambda session, step: None, True),
        (lambda session: str(session), lambda session, step: 60 * session + step, True),
        (lambda session: str(session % 20), lambda session, step: None, True),
        (lambda session: str(session // 5), lambda session, step: None, False),
        (lambda session: None, lambda session, step: session + 500 * step, False),
    ],
)
def test_split_is_temporal_only_if_validation_follows_training(get_user_id, get_timestamp, is_temporal):
    rows = (
        {"session_id": str(n), "item_id": "a", "user_id": get_user_id(n), "timestamp": get_timestamp(n, step)}
        for n in range(100)
        for step in range(4)
    )
    assert split_for_validation(sessionize(build_event_frame(rows), 1800)).is_temporal == is_temporal


def test_untimed_user_sequences_are_not_temporal():
    rows = ({"user_id": str(user), "item_id": "a"} for user in range(100) for _ in range(4))
    assert not split_for_validation(sessionize(build_event_frame(rows), 1800)).is_temporal


def test_time_gap_is_measured_from_the_previous_event():
    events = build_event_frame({"session_id": "s", "item_id": "a", "timestamp": time} for time in (0, 5, 1700))
    sessions = sessionize(events, 1800)
    inputs = encode_sessions(sessions, VocabularyIndex(build_vocabulary(sessions))).inputs
    assert inputs[:, TIME_GAP_COLUMN].tolist() == [0, 4, 12]


def test_hour_and_weekday_come_from_the_event_timestamp():
    index = VocabularyIndex(Vocabulary(["a"], [], [], has_timestamps=True))
    inputs = encode_interactions(index, ["a"] * 2, [""] * 2, [0, 86400 + 7200], [None] * 2, [0, 0], [None] * 2)
    hours, weekdays = inputs[:, FIRST_CONTEXT_COLUMN:].T
    assert (np.diff(hours).item(), np.diff(weekdays).item()) == (2, 1)

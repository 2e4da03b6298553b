"""Negative and passive events in the frames that models are trained on."""

import random
from math import inf

import polars as pl
import pytest

from nextpick.config.settings import Settings
from nextpick.data.event_labels import build_event_labels
from nextpick.data.interactions import build_interactions
from nextpick.data.sequences import sessionize
from nextpick.data.session_chunks import sessionize_chunks, spill_events
from nextpick.data.splits import split_for_validation
from nextpick.data.vocabulary import add_side_features, build_vocabulary
from nextpick.features.rating_range import fit_negative_threshold
from nextpick.features.vocabulary import Vocabulary, VocabularyIndex
from nextpick.records.metadata import SideFeatures
from tests.support.synthetic_events import build_event_frame


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([1, 2, 3, 4, 5] * 20, 3),
        ([1, 1, 1, 5] * 10, 3),
        ([4, 5] * 20, 3),
        ([1, 2, 3, 4, 5] * 40 + [10, 1e9], 3),
        ([0.5, 2, 3.5, 4, 5], 2.75),
        (list(range(1, 11)), 5.5),
        ([0, 1, 1], 0.5),
        ([0, 40, 80, 100], 50),
        ([-10, 3, 10] * 10, None),
        ([1] * 60 + [2] * 25 + [3] * 8 + [4] * 4 + [5] * 3, None),
        ([3, 20, 150, 700, 11351], None),
        ([1] * 50, None),
        ([], None),
    ],
)
def test_negative_threshold_is_the_midpoint_of_a_bounded_scale(ratings, expected):
    assert fit_negative_threshold(ratings) == expected


@pytest.mark.parametrize("positive_from", [0, 4])
def test_labels_match_the_serving_classifier(positive_from):
    rng, settings = random.Random(0), Settings(positive_from=positive_from)
    types, ratings = ["view", "addtocart", "Refund", "thumbs_down", "share"], [None, -1, 1, 2, 3, 4, 5, 5, 5]
    rows = [{"item_id": "a", "event_type": rng.choice(types), "rating": rng.choice(ratings)} for _ in range(200)]
    labels = build_event_labels(events := build_event_frame(rows), settings)
    classifier = settings.create_event_types(labels.negative_below)
    expected = [classifier.classify_event(row["event_type"], row["rating"]) == "negative" for row in rows]
    assert events.select(labels.is_negative).to_series().to_list() == expected


@pytest.mark.parametrize(
    ("event_types", "expected"),
    [
        ("view addtocart", 2),
        ("transaction view", 3),
        ("view refund", -inf),
        ("purchase refund view", -inf),
        ("view remove_from_cart add_to_cart", 2),
    ],
)
def test_pair_value_is_the_highest_level_unless_the_last_feedback_is_negative(event_types, expected):
    rows = ({"user_id": "u", "item_id": "a", "event_type": name} for name in event_types.split())
    sessions = sessionize(build_event_frame(rows), 1800)
    index = VocabularyIndex(add_side_features(build_vocabulary(sessions), sessions, SideFeatures(), []))
    data = build_interactions(sessions, SideFeatures(), index, build_event_labels(sessions, Settings()))
    assert data.values.tolist() == [expected]


def test_passive_event_neither_enters_nor_extends_a_session():
    events = [("view", 0), ("impression", 1500), ("view", 3000)]
    rows = ({"session_id": "s", "item_id": "a", "event_type": name, "timestamp": time} for name, time in events)
    assert sessionize_chunks(spill_events([build_event_frame(rows)]), Settings()).collect()["session"].to_list() == [
        0,
        1,
    ]


def test_validation_session_needs_two_positive_events():
    events = [(session, name) for session in "abc" for name in ("view", "dislike" if session == "c" else "view")]
    rows = ({"session_id": session, "item_id": "a", "event_type": name} for session, name in events)
    split = split_for_validation(sessionize(build_event_frame(rows), 1800), pl.col("event_type") == "view")
    assert split.validation["session_id"].to_list() == ["b", "b"]


def test_order_lines_that_share_an_event_id_are_not_duplicates():
    rows = ({"session_id": "s", "event_id": "order", "item_id": item_id} for item_id in "abcb")
    assert sessionize(build_event_frame(rows), 1800)["item_id"].to_list() == ["a", "b", "c"]


def test_unknown_spelling_has_the_index_of_a_known_one():
    index = VocabularyIndex(Vocabulary([], ["view", "addtocart", "cart"], [], has_timestamps=False))
    assert index.get_event_type_indices(["cart", "add_to_cart", "share"]) == [3, 2, 0]

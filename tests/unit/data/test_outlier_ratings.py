"""Outlier ratings are removed from the data that every history model trains on."""

import pytest

from nextpick.config.settings import Settings
from nextpick.data.event_labels import build_event_labels
from nextpick.data.interactions import build_interactions
from nextpick.data.sequences import sessionize
from nextpick.data.vocabulary import add_side_features, build_vocabulary
from nextpick.features.vocabulary import VocabularyIndex
from nextpick.records.metadata import SideFeatures
from tests.support.synthetic_events import build_event_frame


def get_training_values(ratings):
    rows = ({"user_id": f"user-{index}", "item_id": "item", "rating": rating} for index, rating in enumerate(ratings))
    sessions = sessionize(build_event_frame(rows), 1800)
    vocabulary = add_side_features(build_vocabulary(sessions), sessions, SideFeatures(), ["view"])
    labels = build_event_labels(sessions, Settings())
    return set(build_interactions(sessions, SideFeatures(), VocabularyIndex(vocabulary), labels).values.tolist())


@pytest.mark.parametrize("outliers", [[1790000000], [1e39], [-1e300], [99], [-999, 50, 1e9], [1790000000] * 5])
def test_outliers_do_not_reach_any_model(outliers):
    assert get_training_values([1, 2, 3, 4, 5] * 20 + outliers) == {1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    "ratings",
    [[5] * 999 + [1], [1] * 999 + [-1], [0] * 95 + [100] * 5, [1] * 500 + [2**n for n in range(14)], [1, 5], [3]],
    ids=["skewed", "rare dislike", "zero or hundred", "play counts", "two ratings", "one rating"],
)
def test_rare_valid_ratings_are_kept(ratings):
    assert get_training_values(ratings) == set(ratings)

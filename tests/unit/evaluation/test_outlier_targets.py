"""Outlier ratings among the test events."""

from nextpick.config.settings import Settings
from nextpick.evaluation.rating_cases import build_rating_cases
from nextpick.evaluation.splits import split_events
from tests.support.synthetic_ratings import generate_rating_events


def test_outlier_test_rating_is_not_a_target():
    cases = build_rating_cases(split_events("rating", generate_rating_events([1790000000]), None, 1800), Settings())
    assert (len(cases), cases.target_values.max()) == (799, 5)

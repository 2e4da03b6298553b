import pytest

from nextpick.config.feeds import Feed
from nextpick.config.rules import Rules
from nextpick.data.sequences import sessionize
from nextpick.evaluation.cases import MISS_RANK, build_next_item_cases
from nextpick.evaluation.predictions import rank_with_popularity
from tests.support.evaluation import SETTINGS
from tests.support.synthetic_events import build_event_frame

RANKING = [("a", 0.4), ("b", 0.2), ("c", 0.2), ("d", 0.1)]


def rank_target(first_item_id, target_id, feed=None, count=20):
    rows = {"item_id": first_item_id, "event_type": "purchase"}, {"item_id": target_id}
    cases = build_next_item_cases(sessionize(build_event_frame(row | {"session_id": "s"} for row in rows), 1800))
    [rank] = rank_with_popularity(cases, RANKING, SETTINGS, feed, count)
    return rank


@pytest.mark.parametrize(("target_id", "expected"), [("a", 1), ("b", 3), ("c", 3), ("d", 4), ("e", MISS_RANK)])
def test_popularity_tie_counts_against_target(target_id, expected):
    assert rank_target("x", target_id) == expected


def test_popularity_tie_across_end_of_list_is_miss():
    assert rank_target("x", "b", count=2) == MISS_RANK


@pytest.mark.parametrize("feed", [Feed(exclude="current"), Feed(exclude="none", rules=Rules(exclude_bought=True))])
def test_popularity_baseline_applies_feed_exclusions(feed):
    assert (rank_target("a", "a", feed), rank_target("a", "d", feed)) == (MISS_RANK, 3)


def test_pins_do_not_affect_ranks():
    assert rank_target("x", "a", Feed(rules=Rules(pins=("d",)))) == 1

import pytest

from nextpick.evaluation.counting import CountingBaseline
from tests.support.synthetic_events import START_TIME


def count_events(*events):
    """Return a baseline that has counted `events`: an item id, the one before it, and minutes after START_TIME."""
    baseline = CountingBaseline(count=3)
    for item_id, previous_item_id, minutes in events:
        baseline.add_event(item_id, previous_item_id, START_TIME + 60 * minutes)
    return baseline


@pytest.mark.parametrize(("minutes", "expected"), [(90, ["old", "new"]), (100, ["new", "old"])])
def test_transitions_have_half_life_of_an_hour(minutes, expected):
    # 3 * 0.5 ** (minutes / 60) is 1 after 95 minutes. The last event takes all of the popularity.
    baseline = count_events(*[("old", "a", 0)] * 3, ("new", "a", minutes), ("other", None, minutes + 300))
    assert baseline.recommend_items("a", {"other"}) == expected


def test_first_event_of_session_counts_a_fifth_towards_popularity():
    baseline = count_events(*[("four", None, 0)] * 4, *[("six", None, 0)] * 6, ("later", "a", 0))
    assert baseline.recommend_items("unknown", ()) == ["six", "later", "four"]


def test_all_popularity_is_worth_twenty_transitions():
    events = *[("nineteen", "a", 0)] * 38, *[("twenty-one", "a", 0)] * 42, *[("popular", "b", 60)] * 1000
    assert count_events(*events).recommend_items("a", ()) == ["twenty-one", "popular", "nineteen"]


def test_counts_stay_finite_over_years():
    baseline = count_events(*((f"item-{day}", "a", day * 1440) for day in range(800)))
    assert baseline.recommend_items("a", ()) == ["item-799", "item-798", "item-797"]

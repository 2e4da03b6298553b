"""The task `last`: its split, its cases and its counting baseline."""

import pytest

from nextpick.errors import NextpickError
from nextpick.leaderboard.runner import run_leaderboard
from nextpick.leaderboard.tasks import select_feeds
from tests.support.evaluation import SETTINGS, build_evaluator
from tests.support.synthetic_events import build_event_frame, ignore_progress


def parse_sequences(**sequences):
    """Build untimed events from each user's string of one-letter item ids."""
    rows = ({"user_id": user, "item_id": item_id} for user, item_ids in sequences.items() for item_id in item_ids)
    return build_event_frame(rows)


def describe_cases(evaluator):
    """Return each case's query items and target."""
    cases = evaluator.cases
    return [
        ("".join(each.item_id for each in query.session), cases.item_table.ids[target])
        for query, target in zip(cases.queries, cases.target_items, strict=True)
    ]


def score_counting(train, test, k):
    metrics = build_evaluator("last", train, test, cutoffs=[k]).score_baseline().metrics
    return metrics[f"mrr@{k}"].value


def test_default_split_holds_out_last_event_of_each_user():
    evaluator = build_evaluator("last", parse_sequences(ann="abcdefghij", bob="ca", single="b"))
    assert describe_cases(evaluator) == [("abcdefghi", "j"), ("c", "a")]
    assert "".join(evaluator.split.train["item_id"]) == "abcdefghicb"


def test_each_test_row_follows_training_sequence():
    evaluator = build_evaluator("last", parse_sequences(ann="ab", bob="c"), parse_sequences(bob="a", ann="cd", new="a"))
    assert describe_cases(evaluator) == [("c", "a"), ("ab", "c"), ("ab", "d"), ("", "a")]


def test_sequence_spans_sessions_and_timeouts():
    events = build_event_frame(
        {"user_id": user, "session_id": session, "item_id": item_id, "timestamp": 1e9 + day * 86400}
        for user, session, item_id, day in [("ann", "3", "c", 9), (None, "1", "a", 0), ("ann", "1", "b", 0.001)]
    )
    evaluator = build_evaluator("last", events)
    assert describe_cases(evaluator) == [("ab", "c")]
    assert evaluator.split.train["session"].n_unique() == 1


def test_items_older_than_the_query_are_excluded():
    item_ids = [f"item-{number}" for number in range(100)]
    cases = build_evaluator("last", parse_sequences(ann=item_ids)).cases
    assert cases.excluded_item_ids == [set(item_ids[:-1])]


def test_negative_test_event_is_not_a_case():
    test = build_event_frame([{"user_id": "ann", "item_id": "c", "event_type": "dislike"}])
    with pytest.raises(NextpickError, match="no positive event"):
        build_evaluator("last", parse_sequences(ann="ab"), test)


def test_counting_ranks_frequent_successor_above_popular_item():
    train = parse_sequences(ann="a", **{f"x{n}": "ab" for n in range(9)}, **{f"y{n}": "c" for n in range(12)})
    assert score_counting(train, parse_sequences(ann="b"), 2) == 1
    assert score_counting(train, parse_sequences(ann="c"), 2) == 1 / 2


def test_counting_excludes_seen_items():
    train = parse_sequences(ann="ba", bob="ab", cat="ab", dan="c")
    assert score_counting(train, parse_sequences(ann="b"), 3) == 0
    assert score_counting(train, parse_sequences(ann="c"), 3) == 1


@pytest.mark.parametrize("item_id", "bcde")
def test_counting_counts_ties_against_target(item_id):
    train, test = parse_sequences(ann="a", bob="bcde"), parse_sequences(ann=item_id)
    assert (score_counting(train, test, 2), score_counting(train, test, 4)) == (0, 1 / 4)


def test_leaderboard_includes_counting():
    evaluator = build_evaluator("last", parse_sequences(ann="abc", bob="abcd"))
    assert list(select_feeds("last", ["counting"], SETTINGS)) == ["popular"]
    assert run_leaderboard(evaluator, {}, ignore_progress).to_dict()["counting"]["recall@5"] == 0.5

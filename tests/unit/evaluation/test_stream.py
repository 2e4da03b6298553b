import polars as pl
import pytest

from tests.support.evaluation import build_evaluator
from tests.support.synthetic_events import START_TIME, build_event_frame, generate_ring_events, generate_taste_events

TEST_TIME = START_TIME + 86400


def score_feed(evaluator, release, has_ranker, name="next"):
    return evaluator.score_stream(name, evaluator.load_release(release), has_ranker)


def get_recall(metric_set):
    return metric_set.metrics["recall@5"].value


@pytest.fixture(scope="module")
def shifted_evaluator():
    """In the two test hours, item n is followed by item n + 17, and not by item n + 1 as in training."""
    test = generate_ring_events(17, session_count=650, has_timestamps=True, start_time=TEST_TIME, session_prefix="t")
    # Sessions that overlap make batches larger than one event.
    test = test.with_columns(pl.col("timestamp") + 100 * pl.int_range(pl.len()).over("session_id"))
    return build_evaluator("stream", generate_ring_events(1, has_timestamps=True), test)


def test_ranker_learns_what_the_release_does_not_know(shifted_evaluator, ascending_release):
    assert score_feed(shifted_evaluator, ascending_release, has_ranker=True).hourly_metrics[2]["recall@5"] > 0.9


def test_release_alone_does_not_learn(shifted_evaluator, ascending_release):
    assert get_recall(score_feed(shifted_evaluator, ascending_release, has_ranker=False)) < 0.2


def test_hours_divide_the_cases(shifted_evaluator):
    hours = shifted_evaluator.score_baseline().hourly_metrics
    assert list(hours) == [1, 2]
    assert hours[1]["cases"] + hours[2]["cases"] == len(shifted_evaluator.cases)
    assert hours[1]["recall@5"] < hours[2]["recall@5"]


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_release_alone_has_the_metrics_of_the_task_next(ascending_release, has_timestamps):
    test = generate_ring_events(1, session_count=50, has_timestamps=has_timestamps, seed=3, noise=0.3)
    stream, offline = (
        build_evaluator(task, generate_ring_events(1), test, cutoffs=(1,)) for task in ("stream", "next")
    )
    expected = offline.score_release(offline.load_release(ascending_release)).metrics["recall@1"].value
    assert score_feed(stream, ascending_release, has_ranker=False).metrics["recall@1"].value == expected


def test_event_is_scored_before_it_is_counted(ascending_release):
    # Each item occurs once, and all events have one timestamp, so only a leak can predict an item.
    rows = ({"session_id": f"t{n // 3}", "item_id": f"new-{n}", "timestamp": TEST_TIME} for n in range(90))
    evaluator = build_evaluator("stream", generate_ring_events(1), build_event_frame(rows), cutoffs=(5, 200))
    for metric_set in evaluator.score_baseline(), score_feed(evaluator, ascending_release, has_ranker=True):
        assert metric_set.metrics["recall@200"].value == 0


def test_feed_based_on_users_is_scored_on_their_profiles(for_you_release):
    test = generate_taste_events(user_count=30, start_time=TEST_TIME + 86400, seed=1)
    test = test.with_columns(user_id="new-" + test["user_id"])
    evaluator = build_evaluator("stream", generate_taste_events(), test, cutoffs=(9,))
    assert score_feed(evaluator, for_you_release, True, "for_you").metrics["recall@9"].value > 0.95


@pytest.mark.parametrize("has_timestamps", [True, False])
def test_counting_starts_from_the_last_training_events(has_timestamps):
    train = generate_ring_events(1, has_timestamps=has_timestamps)
    test = generate_ring_events(1, session_count=3, has_timestamps=has_timestamps, start_time=START_TIME + 4100, seed=1)
    assert get_recall(build_evaluator("stream", train, test).score_baseline()) == 1

import pytest

from nextpick.data.sequences import sessionize
from nextpick.errors import NextpickError
from nextpick.evaluation.baselines import predict_with_biases
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.evaluation.splits import split_events
from tests.support.evaluation import build_evaluator, parse_ratings
from tests.support.synthetic_events import START_TIME, build_event_frame, generate_ring_events


def get_item_numbers(interactions):
    return [int(interaction.item_id) for interaction in interactions]


def test_next_task_splits_at_one_time_and_continues_open_sessions():
    rows = [{"session_id": f"s{n % 2}", "item_id": str(n), "timestamp": START_TIME + n} for n in range(20)]
    evaluator = build_evaluator("next", build_event_frame(reversed(rows)))
    cases = evaluator.cases
    assert sorted(map(int, evaluator.split.train["item_id"])) == list(range(18))
    assert [cases.item_table.ids[index] for index in cases.target_items] == ["18", "19"]
    assert [get_item_numbers(query.session) for query in cases.queries] == [[*range(0, 18, 2)], [*range(1, 19, 2)]]


@pytest.mark.parametrize("task", ["topn", "rating"])
@pytest.mark.parametrize(("has_timestamps", "newest_items"), [(False, "89"), (True, "10")])
def test_user_tasks_hold_out_newest_events_of_each_user(task, has_timestamps, newest_items):
    rows = (
        {"user_id": user, "item_id": str(n), "timestamp": START_TIME - n if has_timestamps else None}
        for user in "uv"
        for n in range(10)
    )
    train, test = split_events(task, build_event_frame([*rows, {"user_id": "once", "item_id": "0"}]), None, 1800)
    assert test.select("user_id", "item_id").rows() == [(user, item) for user in "uv" for item in newest_items]
    assert train.height == 17


def test_training_events_of_split_yield_validation_cases():
    train, _ = split_events("next", generate_ring_events(1), None, 1800)
    assert len(build_next_item_cases(train)) == train.height - train["session"].n_unique()


def test_profile_holds_earlier_sessions_from_login_on():
    earlier = sessionize(build_event_frame([{"session_id": "a", "user_id": "u", "item_id": "0"}]), 1800)
    rows = ({"session_id": "b", "user_id": "u" if n > 1 else None, "item_id": str(n)} for n in (1, 2, 3))
    cases = build_next_item_cases(sessionize(build_event_frame(rows), 1800), earlier_sessions=earlier)
    assert [(query.user_id, get_item_numbers(query.profile)) for query in cases.queries] == [(None, []), ("u", [0])]


def test_profile_holds_interactions_that_long_session_evicted():
    rows = ({"session_id": "s", "user_id": "u", "item_id": str(n)} for n in range(100))
    cases = build_next_item_cases(sessionize(build_event_frame(rows), 1800))
    for length, query in enumerate(cases.queries, 1):
        assert set(get_item_numbers(query.list_interactions())) == set(range(length))


def test_rating_task_requires_ratings():
    with pytest.raises(NextpickError, match="needs ratings"):
        build_evaluator("rating", generate_ring_events(1))


def test_bias_baseline_fits_biases_and_predicts_mean_for_unknown_ids():
    def format_history(user, items):
        return " ".join(f"{item}-{2 + user % 2 + 2 * (item % 2)}" for item in items)

    train = parse_ratings(*(format_history(user, range(user % 3, 100)) for user in range(100)))
    test = parse_ratings("", format_history(1, [0]), format_history(2, [0, 1]), unknown="new1")
    predicted = predict_with_biases(build_evaluator("rating", train, test).cases.ratings)
    assert predicted == pytest.approx([3, 2, 4, 3.5], abs=0.2)  # shrunk towards the mean

import pytest

from nextpick.errors import UsageError
from nextpick.leaderboard.tasks import infer_task, select_feeds
from tests.support.evaluation import SETTINGS, generate_parity_ratings
from tests.support.synthetic_events import generate_ring_events


@pytest.mark.parametrize(
    ("names", "expected"),
    [([], "next"), (["als"], "topn"), (["rbm", "acf"], "rating"), (["rbm", "als"], "topn"), (["all"], "next")],
)
def test_task_of_rating_log_follows_models(names, expected):
    assert infer_task(generate_parity_ratings(), names, SETTINGS) == expected


def test_task_of_session_log_is_next():
    assert infer_task(generate_ring_events(1), ["als"], SETTINGS) == "next"


def test_rating_task_rejects_ranking_model():
    with pytest.raises(UsageError, match=r"als ranks items .* autorec"):
        select_feeds("rating", ["all", "als"], SETTINGS)


def test_all_selects_only_rating_models_in_rating_task():
    assert {"rbm", "als", "next"} & select_feeds("rating", ["all"], SETTINGS).keys() == {"rbm"}

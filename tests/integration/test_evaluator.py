"""Trained releases, scored through the serving pipeline."""

from unittest.mock import patch

import numpy as np
import pytest

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.evaluation.cases import build_next_item_cases
from nextpick.evaluation.predictions import predict_lists, rank_with_release
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.models.collaborative.popular import Popular, PopularConfig
from nextpick.records.metadata import SideFeatures
from nextpick.training.candidate import build_release
from nextpick.training.job import TrainingJob
from tests.support.evaluation import SETTINGS, build_evaluator, parse_ratings
from tests.support.serving import load_pipeline, recommend_item_ids
from tests.support.synthetic_events import build_event_frame, generate_ring_events, generate_ring_rows, ignore_progress

POSITIVE_FROM_4 = Settings(device="cpu", positive_from=4)
RING_EVENTS = generate_ring_events(1, noise=0.3)


def train_model(name, evaluator):
    job = TrainingJob(name, evaluator.settings.get_feed(name), SideFeatures(), evaluator.settings, ignore_progress)
    return build_release(job, evaluator.split.train)


def compute_metrics(evaluator, release):
    metrics = evaluator.score_release(evaluator.load_release(release)).metrics
    return {name: estimate.value for name, estimate in metrics.items()}


@pytest.fixture(scope="module")
def score_popular():
    """Return a function that scores `popular` at `k`. By positive ratings, a leads, b to e tie, and f and g follow."""
    train = parse_ratings("a5 b5 c5 d5 e5 f5 g5", "a5 b5 c5 d5 e5 f5", "a5 b5 c5 d5 e5", likes_a="a5", dislikes_a="a1")
    with patch.object(Popular, "config", PopularConfig(half_life=np.inf)):
        release = train_model("popular", build_evaluator("topn", train, parse_ratings(new="a5"), POSITIVE_FROM_4))

    def score_popular(k, **test):
        return compute_metrics(build_evaluator("topn", train, parse_ratings(**test), POSITIVE_FROM_4, [k]), release)

    return score_popular


@pytest.fixture(scope="module")
def ring_release():
    return train_model("itemknn", build_evaluator("next", RING_EVENTS, RING_EVENTS))


@pytest.mark.parametrize("item_id", "bcde")
def test_tie_counts_against_target_beyond_end_of_list(score_popular, item_id):
    assert score_popular(2, likes_a=f"{item_id}5")["recall@2"] == 0
    assert score_popular(4, likes_a=f"{item_id}5")["mrr@4"] == 1 / 4
    assert score_popular(4, likes_a=f"{item_id}5")["auc"] == pytest.approx(2 / 5)


@pytest.mark.parametrize("non_target_id", "bcde")
def test_tie_counts_against_every_target(score_popular, non_target_id):
    targets = " ".join(f"{item_id}5" for item_id in "bcde" if item_id != non_target_id)
    assert score_popular(1, likes_a=targets)["precision@1"] == 0
    assert score_popular(2, likes_a=targets)["precision@2"] == 1 / 2


def test_negative_training_item_is_demoted_but_not_excluded(score_popular):
    assert score_popular(1, dislikes_a="a5 g3")["recall@1"] == 0
    assert score_popular(7, dislikes_a="a5 g3")["recall@7"] == 1


def test_only_new_positive_test_items_are_targets(score_popular):
    assert score_popular(4, likes_a="b5 c5 d5 e4 a5 f3")["ndcg@4"] == pytest.approx(1)
    with pytest.raises(NextpickError, match="no liked item"):
        score_popular(1, likes_a="a5 b3")


def test_unknown_user_gets_fallback_and_unknown_item_is_miss(score_popular):
    metrics = score_popular(1, unknown="a4 unknown5")
    assert (metrics["recall@1"], metrics["utility@1"], metrics["auc"]) == (0.5, 4, 0.5)


def test_scored_lists_match_served_lists(ring_release):
    unknown_session = ({"session_id": "unknown", "item_id": item_id} for item_id in ("x", "item-1"))
    test = build_event_frame([*generate_ring_rows(1, 30, seed=1), *unknown_session])
    evaluator = build_evaluator("next", RING_EVENTS, test)
    lists = predict_lists(evaluator.cases, evaluator.load_release(ring_release), SETTINGS, 59)
    served_lists = recommend_item_ids(load_pipeline(ring_release), evaluator.cases.queries, 59)
    for indices, served_ids in zip(lists[:-1], served_lists, strict=False):
        item_ids = [evaluator.cases.item_table.ids[index] for index in indices]
        assert item_ids[0] in served_ids[:3]
        assert set(item_ids) == set(served_ids)
    assert len(set(lists[-1]) - {0}) == 59


def test_next_task_matches_gate_metrics(ring_release):
    test = generate_ring_events(1, session_count=80, seed=1, noise=0.3)
    evaluator = build_evaluator("next", RING_EVENTS, test, min_prefix=2)
    metrics = compute_metrics(evaluator, ring_release)
    gate_cases = build_next_item_cases(evaluator.split.test, min_prefix=2)
    expected = summarize_ranks(rank_with_release(gate_cases, ring_release, SETTINGS, 5), [5])
    assert len(evaluator.cases) == expected.pop("cases")
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    assert metrics["recall@5"] > 0.4


def test_utility_without_ratings_is_price(ring_release):
    side_features = SideFeatures({item_id: {"item_id": item_id, "price": 7.0} for item_id in RING_EVENTS["item_id"]})
    test = generate_ring_events(1, session_count=80, seed=1, noise=0.3)
    evaluator = build_evaluator("next", RING_EVENTS, test, side_features=side_features)
    assert compute_metrics(evaluator, ring_release)["utility@5"] == 7


def test_sampled_auc_approximates_exact_auc(ring_release):
    evaluator = build_evaluator("next", RING_EVENTS, generate_ring_events(1, seed=1, noise=0.3))
    exact_auc = compute_metrics(evaluator, ring_release)["auc"]
    limits = {"MAX_SCORE_COUNT": 0, "MIN_NEGATIVE_COUNT": 20, "SCORE_BATCH_SIZE": 500}
    with patch.multiple("nextpick.evaluation.ranking_auc", **limits):
        assert 0 < abs(compute_metrics(evaluator, ring_release)["auc"] - exact_auc) < 0.02

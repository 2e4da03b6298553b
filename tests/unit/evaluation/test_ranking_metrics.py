"""Each ranking metric against scikit-learn or a direct computation."""

from itertools import combinations
from math import isnan, log2

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as sk

from nextpick.config.settings import Settings
from nextpick.evaluation.metric_set import FALSE_POSITIVE_RATES
from nextpick.evaluation.ranking_auc import compute_fractions_below
from nextpick.records.metadata import SideFeatures
from tests.support.evaluation import build_evaluator
from tests.support.synthetic_events import build_event_frame

USER_COUNT, ITEM_COUNT, LIST_LENGTH = 30, 40, 12
CUTOFFS = 1, 5, LIST_LENGTH


class RandomRanking:
    """Random scores [users, items], with random train and test items for each user."""

    def __init__(self):
        rng = np.random.default_rng(0)
        draws = rng.random((USER_COUNT, ITEM_COUNT))
        self.is_train, self.is_target = draws < 0.2, draws > np.linspace(0.7, 0.9, USER_COUNT)[:, None]
        self.ratings = rng.integers(1, 6, draws.shape)
        self.scores = np.where(self.is_train, -9, rng.random(draws.shape) + 0.3 * self.is_target)
        self.lists = (-self.scores).argsort(axis=1)[:, :LIST_LENGTH]
        train, test = (
            build_event_frame(
                {"user_id": f"{user:02}", "item_id": str(item), "rating": float(self.ratings[user, item])}
                for user, item in np.argwhere(mask)
            )
            for mask in (self.is_train, self.is_target)
        )
        side_features = SideFeatures({str(item): {} for item in range(ITEM_COUNT)})
        settings = Settings(device="cpu", positive_from=1)  # so that every rating is a target
        evaluator = build_evaluator("topn", train, test, settings, cutoffs=CUTOFFS, side_features=side_features)
        cases, scores = evaluator.cases, self.scores.astype(np.float32)
        indices = cases.item_table.get_indices(map(str, range(ITEM_COUNT)))
        aucs = compute_fractions_below(scores, scores, ~self.is_train & ~self.is_target)
        target_aucs = aucs[cases.target_cases, indices.argsort()[cases.target_items - 1]]
        self.metric_set = evaluator.score_lists(indices[self.lists], target_aucs)

    def get_listed_mask(self, k):
        is_listed = np.zeros_like(self.is_target)
        np.put_along_axis(is_listed, self.lists[:, :k], True, 1)
        return is_listed

    def get_metric(self, name):
        return pytest.approx(self.metric_set.metrics[name].value)


@pytest.fixture(scope="module")
def ranking():
    return RandomRanking()


@pytest.mark.parametrize("k", CUTOFFS)
def test_precision_recall_and_f1_match_sklearn(ranking, k):
    precision = sk.precision_score(ranking.is_target, ranking.get_listed_mask(k), average="samples")
    recall = sk.recall_score(ranking.is_target, ranking.get_listed_mask(k), average="samples")
    assert precision == ranking.get_metric(f"precision@{k}")
    assert recall == ranking.get_metric(f"recall@{k}")
    assert recall == pytest.approx(ranking.metric_set.recall_curve[k - 1])
    assert stats.hmean([precision, recall]) == ranking.get_metric(f"f1@{k}")


@pytest.mark.parametrize("k", CUTOFFS)
def test_ndcg_matches_sklearn(ranking, k):
    assert sk.ndcg_score(ranking.is_target, ranking.scores, k=k) == ranking.get_metric(f"ndcg@{k}")


@pytest.mark.parametrize("k", CUTOFFS)
def test_hit_ratio_mrr_and_map_match_direct_computation(ranking, k):
    hit_ranks = [
        [rank for rank, item in enumerate(items[:k], 1) if ranking.is_target[user, item]]
        for user, items in enumerate(ranking.lists)
    ]
    assert np.mean([bool(ranks) for ranks in hit_ranks]) == ranking.get_metric(f"hit_ratio@{k}")
    assert np.mean([1 / ranks[0] if ranks else 0 for ranks in hit_ranks]) == ranking.get_metric(f"mrr@{k}")
    precision_sums = [sum(count / rank for count, rank in enumerate(ranks, 1)) for ranks in hit_ranks]
    assert np.mean(precision_sums / ranking.is_target.sum(axis=1)) == ranking.get_metric(f"map@{k}")


def test_coverage_is_fraction_of_catalogue_listed(ranking):
    assert len(set(ranking.lists[:, 0])) / ITEM_COUNT == ranking.get_metric("coverage@1")


def test_novelty_is_mean_self_information(ranking):
    bits = [-log2(ranking.is_train[:, item].mean()) for item in ranking.lists[:, :5].flat]
    assert np.mean(bits) == ranking.get_metric("novelty@5")


def test_diversity_is_mean_pairwise_cosine_distance(ranking):
    cosines = sk.pairwise.cosine_similarity(ranking.is_train.T)
    distances = [1 - cosines[pair] for items in ranking.lists[:, :5] for pair in combinations(items, 2)]
    assert np.mean(distances) == ranking.get_metric("diversity@5")


def test_diversity_of_one_item_is_nan(ranking):
    assert isnan(ranking.metric_set.metrics["diversity@1"].value)


def test_utility_is_mean_rating_of_hits(ranking):
    assert ranking.ratings[ranking.is_target & ranking.get_listed_mask(5)].mean() == ranking.get_metric("utility@5")


def test_auc_matches_sklearn_and_roc_curve(ranking):
    rows = zip(ranking.is_target, ranking.scores, ~ranking.is_train, strict=True)
    auc = np.mean([sk.roc_auc_score(is_target[mask], scores[mask]) for is_target, scores, mask in rows])
    assert auc == ranking.get_metric("auc")
    assert sk.auc(FALSE_POSITIVE_RATES, ranking.metric_set.roc_curve) == pytest.approx(auc, abs=0.005)


@pytest.mark.parametrize("target_count", [1, 2])
def test_auc_counts_tie_against_target(target_count):
    negative_scores, is_eligible = np.float32([[1, 2, 2, 3, 0]]), np.array([[True] * 4 + [False]])
    fractions = compute_fractions_below(np.full((1, target_count), 2, np.float32), negative_scores, is_eligible)
    assert fractions.tolist() == [[0.25] * target_count]

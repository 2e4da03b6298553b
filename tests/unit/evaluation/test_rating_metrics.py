import numpy as np
import pytest
from sklearn import metrics as sk

from nextpick.evaluation.metric_set import FALSE_POSITIVE_RATES
from nextpick.evaluation.rating_metrics import compute_rating_metrics


def generate_predictions(rng, user_count=60):
    """Return actual ratings, predicted ratings and users. Each user's errors share a bias, so they are correlated."""
    users = np.arange(user_count).repeat(rng.integers(5, 15, user_count))
    actual = rng.integers(1, 6, len(users)).astype(float)
    errors = rng.normal(size=user_count)[users] + rng.normal(size=len(actual))
    return actual, (actual + errors).round(1), users


def test_metrics_match_sklearn():
    actual, predicted, users = generate_predictions(np.random.default_rng(0))
    metrics = compute_rating_metrics(actual, predicted, users, 4).metrics
    cells = "true_negatives", "false_positives", "false_negatives", "true_positives"
    assert {name: estimate.value for name, estimate in metrics.items()} == pytest.approx(
        {
            "mse": sk.mean_squared_error(actual, predicted),
            "rmse": sk.root_mean_squared_error(actual, predicted),
            "mae": sk.mean_absolute_error(actual, predicted),
            "accuracy": sk.accuracy_score(actual >= 4, predicted >= 4),
            "auc": sk.roc_auc_score(actual >= 4, predicted),
            "threshold": 4,
            **dict(zip(cells, sk.confusion_matrix(actual >= 4, predicted >= 4).flat, strict=True)),
        }
    )


def test_roc_curve_matches_sklearn():
    actual, predicted, users = generate_predictions(np.random.default_rng(0))
    expected = np.interp(FALSE_POSITIVE_RATES, *sk.roc_curve(actual >= 4, predicted)[:2])
    assert compute_rating_metrics(actual, predicted, users, 4).roc_curve == pytest.approx(expected, abs=0.04)


def test_margins_match_variation_between_user_samples():
    rng = np.random.default_rng(0)
    samples = [compute_rating_metrics(*generate_predictions(rng), 4).metrics for _ in range(500)]
    for sample in samples:
        sample["f1"] = sample["mae"].compute_harmonic_mean(sample["mse"])
    for name in "rmse", "mae", "accuracy", "auc", "f1":
        deviation = np.std([sample[name].value for sample in samples])
        assert np.mean([sample[name].margin for sample in samples]) == pytest.approx(2 * deviation, rel=0.1), name

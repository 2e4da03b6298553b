"""The metrics of predicted ratings."""

from math import nan

import numpy as np

from nextpick.evaluation.confidence_intervals import Doubles, Estimate, estimate_mean
from nextpick.evaluation.metric_set import MetricSet, compute_roc_curve
from nextpick.utils.arrays import Ints, Mask


def compute_rating_metrics(actual: Doubles, predicted: Doubles, cluster_indices: Ints, threshold: float) -> MetricSet:
    """Compare `predicted` with `actual` ratings. Either counts as positive from `threshold` up."""
    is_positive, is_predicted_positive = actual >= threshold, predicted >= threshold
    mse = estimate_mean((predicted - actual) ** 2, cluster_indices)
    auc, positive_aucs = _estimate_auc(predicted, is_positive, cluster_indices)
    confusion_matrix = {
        "true_positives": is_positive & is_predicted_positive,
        "false_positives": ~is_positive & is_predicted_positive,
        "false_negatives": is_positive & ~is_predicted_positive,
        "true_negatives": ~is_positive & ~is_predicted_positive,
    }
    metrics = {
        "rmse": mse.compute_square_root(),
        "mse": mse,
        "mae": estimate_mean(abs(predicted - actual), cluster_indices),
        "accuracy": estimate_mean(is_positive == is_predicted_positive, cluster_indices),
        "auc": auc,
        "threshold": Estimate(threshold),
    }
    metrics |= {name: Estimate(int(mask.sum())) for name, mask in confusion_matrix.items()}
    return MetricSet(metrics, compute_roc_curve(positive_aucs))


def _estimate_auc(predicted: Doubles, is_positive: Mask, cluster_indices: Ints) -> tuple[Estimate, Doubles]:
    """Return the AUC with DeLong's variance, and the fraction of the negatives that each positive outscores."""
    if is_positive.all() or not is_positive.any():
        return Estimate(nan), np.zeros(0)
    positives, negatives, influences = predicted[is_positive], predicted[~is_positive], np.empty(len(predicted))
    positive_aucs = _compute_percentile_ranks(positives, negatives)
    for mask, aucs in (is_positive, positive_aucs), (~is_positive, 1 - _compute_percentile_ranks(negatives, positives)):
        influences[mask] = (aucs - aucs.mean()) / len(aucs)
    return Estimate(float(positive_aucs.mean()), np.bincount(cluster_indices, influences).astype(float)), positive_aucs


def _compute_percentile_ranks(scores: Doubles, reference: Doubles) -> Doubles:
    """Return the fraction of `reference` that is below each of `scores`. A tie counts half."""
    reference = np.sort(reference)
    return (reference.searchsorted(scores, "left") + reference.searchsorted(scores, "right")) / (2 * len(reference))

"""The metrics and curves of one model on one task."""

from dataclasses import dataclass, field
from math import nan

import numpy as np

from nextpick.evaluation.confidence_intervals import Doubles, Estimate

FALSE_POSITIVE_RATES = np.linspace(0, 1, 201) ** 2  # denser where a ROC curve is steep


@dataclass(frozen=True)
class MetricSet:
    """A metric that is undefined for the cases is NaN."""

    metrics: dict[str, Estimate]
    roc_curve: Doubles  # the true positive rates at FALSE_POSITIVE_RATES
    recall_curve: Doubles = field(default_factory=lambda: np.zeros(0))  # at each list length, from 1
    hourly_metrics: dict[int, dict[str, float]] = field(default_factory=dict)  # by hour from 1, in the task `stream`


def compute_roc_curve(aucs: Doubles, weights: Doubles | None = None) -> Doubles:
    """Return the true positive rates, given the fraction `aucs` of the negatives that each positive outscores."""
    if not (is_valid := ~np.isnan(aucs)).any():
        return np.full(len(FALSE_POSITIVE_RATES), nan)
    bins = FALSE_POSITIVE_RATES.searchsorted(1 - aucs[is_valid])
    totals = np.bincount(bins, None if weights is None else weights[is_valid], len(FALSE_POSITIVE_RATES)).cumsum()
    return totals / totals[-1]

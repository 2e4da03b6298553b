"""Estimates with 95% confidence intervals. Cases are clustered by session or user, within which they are correlated."""

from dataclasses import dataclass, field
from math import nan, sqrt

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit

from nextpick.utils.arrays import Ints

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    """`influences` holds each cluster's first-order effect on `value`. They sum to 0."""

    value: float
    influences: Doubles = field(default_factory=lambda: np.zeros(0))

    @property
    def margin(self) -> float:
        """Half the width of the confidence interval; NaN with fewer than two clusters."""
        if (count := len(self.influences)) < 2:
            return nan
        return float(stdtrit(count - 1, 0.975) * sqrt(count / (count - 1)) * np.linalg.norm(self.influences))

    def __sub__(self, other: Estimate) -> Estimate:
        """Return the paired difference of two estimates from the same cases."""
        return Estimate(self.value - other.value, self.influences - other.influences)

    def compute_square_root(self) -> Estimate:
        root = sqrt(self.value)
        return Estimate(root, self.influences / (2 * root or 1))

    def compute_harmonic_mean(self, other: Estimate) -> Estimate:
        total = self.value + other.value or 1
        influences = 2 * (other.value**2 * self.influences + self.value**2 * other.influences) / total**2
        return Estimate(2 * self.value * other.value / total, influences)


def estimate_mean(values: ArrayLike, cluster_indices: Ints) -> Estimate:
    """Estimate the mean of the `values` that are not NaN. `cluster_indices` gives the session or user of each."""
    values = np.asarray(values, np.float64)
    if not (is_valid := ~np.isnan(values)).any():
        return Estimate(nan)
    values, clusters = values[is_valid], np.unique_inverse(cluster_indices[is_valid]).inverse_indices
    return Estimate(float(values.mean()), np.bincount(clusters, values - values.mean()).astype(float) / len(values))

"""The online ranker's running comparison with the release alone, which decides whether the ranker is used."""

import numpy as np
from numpy.typing import NDArray

from nextpick.utils.arrays import Ints

HALF_LIVES = np.array([64, 1000])  # in cases: one window to react to a sudden shift, and one to detect a small gain
MIN_GAIN = 0.01  # of hit rate plus MRR; less is not worth the CPU time
ACTIVATION_MARGINS, DEACTIVATION_MARGINS = np.array([3, 2]), np.array([1, 0])  # standard errors, in each window
MIN_CASE_COUNT = 30


class GainMonitor:
    def __init__(self) -> None:
        self.is_active = False
        self._sums = np.zeros((3, len(HALF_LIVES)))  # decayed sums of the cases, their gains and the squares of those

    @property
    def has_evidence(self) -> bool:
        return bool(self._sums[0].max() >= MIN_CASE_COUNT)

    def record_cases(self, ranks: Ints, release_ranks: Ints) -> None:
        """Count the rank of each next item in the ranker's list and in the release's. A miss is 0."""
        gains = _compute_utility(ranks) - _compute_utility(release_ranks)
        self._sums *= 0.5 ** (len(gains) / HALF_LIVES)
        self._sums += np.array([len(gains), gains.sum(), gains @ gains])[:, None]
        case_counts = self._sums[0]
        means, mean_squares = (sums / case_counts for sums in self._sums[1:])
        if not self.has_evidence:
            return
        errors = np.sqrt((mean_squares - means**2).clip(0) / case_counts)
        is_worse = means[0] + ACTIVATION_MARGINS[0] * errors[0] < 0
        margin = DEACTIVATION_MARGINS if self.is_active else ACTIVATION_MARGINS
        self.is_active = bool((means - margin * errors > MIN_GAIN).any() and not is_worse)


def _compute_utility(ranks: Ints) -> NDArray[np.float64]:
    return (ranks > 0) * (1 + 1 / ranks.clip(1))

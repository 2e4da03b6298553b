"""Detects a sample-ratio mismatch: unit counts that the configured split does not explain."""

from collections.abc import Sequence
from math import lgamma, log

ALPHA = 0.001  # the probability that any look ever flags a correct split
PRIOR_UNIT_COUNT = 20  # the concentration of the Dirichlet prior around the split


def detect_sample_ratio_mismatch(unit_counts: Sequence[int], fractions: Sequence[float]) -> bool:
    """Apply a Dirichlet-multinomial mixture test, which is valid under repeated looks. `fractions` sum to 1."""
    log_ratio = lgamma(PRIOR_UNIT_COUNT) - lgamma(PRIOR_UNIT_COUNT + sum(unit_counts))
    for unit_count, fraction in zip(unit_counts, fractions, strict=True):
        if fraction:
            prior_count = PRIOR_UNIT_COUNT * fraction
            log_ratio += lgamma(prior_count + unit_count) - lgamma(prior_count) - unit_count * log(fraction)
        elif unit_count:
            return True
    return log_ratio >= -log(ALPHA)

"""The normal mixture sequential probability ratio test (Robbins 1970), which is valid under repeated looks."""

from math import log, sqrt


def compute_critical_value(variance: float, prior_variance: float, alpha: float) -> float:
    """Return the number of standard errors from which an estimate with `variance` differs significantly from 0.

    If the true effect is 0, the probability that any look ever reaches it is at most `alpha`. The test is fastest for
    effects near the square root of `prior_variance`. Both variances must be positive.
    """
    return sqrt((1 + variance / prior_variance) * (log(1 + prior_variance / variance) - 2 * log(alpha)))

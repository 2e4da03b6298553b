"""A variant's lift over the control in the mean of a metric, with an interval that is valid under repeated looks."""

from math import ceil, sqrt
from statistics import NormalDist
from typing import Literal, NamedTuple

from msgspec import Struct

from nextpick.experiments.mixture_test import compute_critical_value

MIN_UNIT_COUNT = 30  # in each of the two variants, for the normal approximation
TARGET_LIFT = 0.1  # the lift for which traffic is planned
# Above the 80% that is promised, because the plan rests on a variance that heavy tails usually underestimate.
PLANNED_POWER = 0.95
# Compared with a prior of TARGET_LIFT, this needs a tenth more traffic for that lift and far less for a large one.
PRIOR_LIFT = 0.25
MIN_RELATIVE_VARIANCE = 1e-12  # for a metric that is the same for all units
PLANNING_ITERATIONS = 5


class Sample(NamedTuple):
    """The values of one metric over the units of a variant."""

    unit_count: int
    total: float
    square_total: float

    @property
    def mean(self) -> float:
        return self.total / max(self.unit_count, 1)

    @property
    def variance(self) -> float:
        return max(self.square_total - self.total * self.mean, 0) / max(self.unit_count - 1, 1)


class Lift(Struct, frozen=True):
    """The ratio of two means, minus 1. A value is None where the data leave it undefined or unbounded."""

    estimate: float | None = None
    lower: float | None = None
    upper: float | None = None
    direction: Literal["higher", "lower"] | None = None  # None unless the difference is significant


def pool_samples(*samples: Sample) -> Sample:
    return Sample._make(map(sum, zip(*samples, strict=True)))


def estimate_lift(variant: Sample, control: Sample, alpha: float) -> Lift:
    """The probability that the interval of any look ever excludes the true lift is at most about `alpha`."""
    estimate = variant.mean / control.mean - 1 if variant.unit_count and control.mean > 0 else None
    pooled = pool_samples(variant, control)
    if min(variant.unit_count, control.unit_count) < MIN_UNIT_COUNT or not pooled.mean:
        return Lift(estimate)
    # With heavy tails, a variant that has had no large order yet underestimates its variance, and the pooled variance
    # is too low for a small variant that has had one. The larger of the two is safe in both cases.
    min_variance = max(pooled.variance / pooled.mean**2, MIN_RELATIVE_VARIANCE)
    variant_variance, control_variance = (
        max(sample.variance / pooled.mean**2, min_variance) / sample.unit_count for sample in (variant, control)
    )
    critical_value = compute_critical_value(variant_variance + control_variance, PRIOR_LIFT**2, alpha)
    variant_margin, control_margin = (
        critical_value * sqrt(variance) * abs(pooled.mean) for variance in (variant_variance, control_variance)
    )
    lower, upper = _compute_lift_bounds(variant.mean, variant_margin, control.mean, control_margin)
    if (variant.mean - control.mean) ** 2 <= variant_margin**2 + control_margin**2:
        return Lift(estimate, lower, upper)
    return Lift(estimate, lower, upper, "higher" if variant.mean > control.mean else "lower")


def compute_required_unit_count(pooled: Sample, variant_fraction: float, control_fraction: float, alpha: float) -> int:
    """Return the units of the whole experiment at which `estimate_lift` detects TARGET_LIFT with PLANNED_POWER.

    `variant_fraction` and `control_fraction` are fractions of those units. `pooled.mean` must be positive.
    """
    standard_error = TARGET_LIFT / 5
    for _ in range(PLANNING_ITERATIONS):  # The critical value itself depends on the standard error, but weakly.
        critical_value = compute_critical_value(standard_error**2, PRIOR_LIFT**2, alpha)
        standard_error = TARGET_LIFT / (critical_value + NormalDist().inv_cdf(PLANNED_POWER))
    unit_count = pooled.variance / pooled.mean**2 * (1 / variant_fraction + 1 / control_fraction) / standard_error**2
    return ceil(max(unit_count, MIN_UNIT_COUNT / min(variant_fraction, control_fraction)))


def _compute_lift_bounds(
    variant_mean: float, variant_margin: float, control_mean: float, control_margin: float
) -> tuple[float | None, float | None]:
    """Apply Fieller's theorem, so that the interval excludes 0 exactly when the difference is significant.

    The interval holds the ratios r with (variant_mean - r control_mean)² ≤ variant_margin² + (r control_margin)².
    """
    quadratic, constant = control_mean**2 - control_margin**2, variant_mean**2 - variant_margin**2
    product = variant_mean * control_mean
    if control_mean > control_margin:
        root = sqrt(max(product**2 - quadratic * constant, 0))
        lower, upper = (product - root) / quadratic, (product + root) / quadratic
        return (max(lower, 0) if variant_mean >= 0 else lower) - 1.0, upper - 1
    if control_mean >= 0 and variant_mean > variant_margin:  # The control's mean may be 0, so there is no upper bound.
        return constant / (product + sqrt(product**2 - quadratic * constant)) - 1, None
    return None, None

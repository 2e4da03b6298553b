"""Compares the variants of an experiment with its control, in conversion and in revenue per unit."""

from collections.abc import Mapping
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nextpick.experiments.lift import Lift, Sample, compute_required_unit_count, estimate_lift, pool_samples
from nextpick.experiments.sample_ratio import detect_sample_ratio_mismatch

ALPHA = 0.05  # the probability that any look finds any difference between equal variants, in either metric
# The test caps a unit's revenue at this quantile of all variants' buyers (winsorization). Order values may have no
# finite variance, and no estimate of the traffic that a test needs would then hold.
CAP_QUANTILE = 0.99
# An estimate from n buyers is uncertain, so the required traffic is raised by this factor over the square root of n.
PLANNING_MARGINS = {"conversion": 1, "revenue": 3}
METRICS = tuple(PLANNING_MARGINS)


class VariantOutcomes(NamedTuple):
    unit_count: int
    revenues: NDArray[np.float64]  # [converted units]; a fully refunded one has 0


class Comparison(NamedTuple):
    control: str
    unit_count: int
    lifts: dict[str, dict[str, Lift]]  # by variant other than the control, then by metric
    revenue_cap: float | None  # None if no unit has revenue
    has_sample_ratio_mismatch: bool
    leader: str | None
    required_unit_counts: dict[str, int | None]  # by metric


def compare_variants(outcomes: Mapping[str, VariantOutcomes], split: Mapping[str, float]) -> Comparison:
    """`split` has each variant's percentage, with the control first. `outcomes` must have the same keys."""
    control, *treatments = split
    fractions = {name: percent / sum(split.values()) for name, percent in split.items()}
    served_treatments = [name for name in treatments if fractions[name]]
    alpha = ALPHA / (len(METRICS) * max(len(served_treatments), 1))  # the Bonferroni correction
    revenues = np.concatenate([each.revenues for each in outcomes.values()])
    cap = float(np.quantile(revenues[revenues > 0], CAP_QUANTILE, method="lower")) if (revenues > 0).any() else None
    samples = {name: _compute_samples(outcomes[name], cap or 0) for name in split}
    lifts = {
        name: {metric: estimate_lift(samples[name][metric], samples[control][metric], alpha) for metric in METRICS}
        for name in treatments
    }
    unit_counts = [outcomes[name].unit_count for name in split]
    has_mismatch = detect_sample_ratio_mismatch(unit_counts, list(fractions.values()))
    leader = _select_leader(control, {name: lifts[name] for name in served_treatments}, samples)
    smallest_fraction = min((fractions[name] for name in served_treatments), default=0)
    required_counts: dict[str, int | None] = dict.fromkeys(METRICS)
    for metric, margin in PLANNING_MARGINS.items():
        pooled = pool_samples(*(each[metric] for each in samples.values()))
        if pooled.mean > 0 and smallest_fraction and fractions[control]:
            unit_count = compute_required_unit_count(pooled, smallest_fraction, fractions[control], alpha)
            required_counts[metric] = ceil(unit_count * (1 + margin / sqrt(len(revenues))))
    return Comparison(
        control, sum(unit_counts), lifts, cap, has_mismatch, None if has_mismatch else leader, required_counts
    )


def _compute_samples(outcomes: VariantOutcomes, revenue_cap: float) -> dict[str, Sample]:
    revenues = outcomes.revenues.clip(-revenue_cap, revenue_cap)
    return {
        "conversion": Sample(outcomes.unit_count, len(revenues), len(revenues)),
        "revenue": Sample(outcomes.unit_count, float(revenues.sum()), float(np.square(revenues).sum())),
    }


def _select_leader(
    control: str, lifts: Mapping[str, Mapping[str, Lift]], samples: Mapping[str, Mapping[str, Sample]]
) -> str | None:
    """A variant is ahead of another if it is significantly higher in one metric, and lower in neither."""
    directions = {name: {lift.direction for lift in each.values()} - {None} for name, each in lifts.items()}
    if ahead := [name for name in lifts if directions[name] == {"higher"}]:
        return max(ahead, key=lambda name: (samples[name]["revenue"].mean, samples[name]["conversion"].mean))
    return control if lifts and all(each == {"lower"} for each in directions.values()) else None

from functools import partial

import numpy as np
import pytest

from nextpick.experiments.comparison import METRICS, VariantOutcomes, compare_variants
from nextpick.experiments.lift import Lift, Sample, estimate_lift
from nextpick.experiments.sample_ratio import detect_sample_ratio_mismatch
from tests.support.experiment_simulation import SCENARIOS, simulate_equal_variants, simulate_lift

RUN_COUNT = 40


def compare_equal_groups(**revenues):
    """Compare variants of 10,000 units each, whose buyers have the given `revenues`."""
    outcomes = {name: VariantOutcomes(10_000, np.array(each, float)) for name, each in revenues.items()}
    return compare_variants(outcomes, dict.fromkeys(outcomes, 100 / len(outcomes)))


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_daily_looks_at_equal_variants_rarely_find_difference_or_mismatch(scenario):
    outcomes = [simulate_equal_variants(SCENARIOS[scenario], seed) for seed in range(RUN_COUNT)]
    assert sum(map(any, outcomes)) <= 0.05 * RUN_COUNT


@pytest.mark.parametrize("metric", METRICS)
def test_lift_is_found_at_requested_traffic(metric):
    assert sum(simulate_lift(SCENARIOS["50/50"], metric, seed)[0] for seed in range(RUN_COUNT)) >= 0.8 * RUN_COUNT


def test_intervals_of_all_looks_contain_true_lift():
    rng, unit_counts = np.random.default_rng(0), np.arange(1, 31) * 1000

    def is_always_covered():
        variant, control = (
            [Sample(n, k, k) for n, k in zip(unit_counts, rng.binomial(1000, rate, 30).cumsum(), strict=True)]
            for rate in (0.15, 0.1)
        )
        return all(
            lift.lower <= 0.5 <= lift.upper
            for lift in map(partial(estimate_lift, alpha=0.05), variant, control, strict=True)
        )

    assert sum(is_always_covered() for _ in range(200)) >= 190


def test_one_huge_order_does_not_hide_lift():
    assert compare_equal_groups(control=[10] * 500 + [1e7], treatment=[15] * 500).leader == "treatment"


def test_control_leads_if_every_variant_is_lower():
    assert compare_equal_groups(control=[10] * 900, a=[10] * 500, b=[10] * 500).leader == "control"


def test_control_does_not_lead_while_one_variant_ties():
    assert compare_equal_groups(control=[10] * 900, a=[10] * 500, b=[10] * 900).leader is None


def test_best_of_several_higher_variants_leads():
    assert compare_equal_groups(control=[10] * 500, a=[10] * 900, b=[12] * 900).leader == "b"


def test_opposite_metrics_give_no_leader():
    assert compare_equal_groups(control=[40] * 500, treatment=[10] * 900).leader is None


def test_lift_over_control_without_orders_has_only_lower_bound():
    lift = compare_equal_groups(control=[], treatment=[10] * 200).lifts["treatment"]["conversion"]
    assert (lift.estimate, lift.lower > 0, lift.upper, lift.direction) == (None, True, None, "higher")


def test_few_units_give_no_interval():
    assert estimate_lift(Sample(10, 10, 10), Sample(10, 1, 1), 0.05) == Lift(9)


@pytest.mark.parametrize(
    ("unit_counts", "fractions", "expected"),
    [
        ([0, 0], [0.5, 0.5], False),
        ([5050, 4950], [0.5, 0.5], False),
        ([5300, 4700], [0.5, 0.5], True),
        ([40, 0], [0.5, 0.5], True),
        ([900, 100, 0], [0.9, 0.1, 0], False),
        ([900, 100, 1], [0.9, 0.1, 0], True),
    ],
)
def test_sample_ratio_mismatch(unit_counts, fractions, expected):
    assert detect_sample_ratio_mismatch(unit_counts, fractions) == expected

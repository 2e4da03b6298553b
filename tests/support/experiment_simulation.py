"""Simulated experiments, which the report's own `compare_variants` evaluates."""

from typing import NamedTuple

import numpy as np

from nextpick.experiments.comparison import VariantOutcomes, compare_variants
from nextpick.experiments.lift import TARGET_LIFT

DAY_COUNT = 30
PILOT_UNIT_COUNT = 3000  # at the look whose report asks for more traffic
REPEAT_PROBABILITY = 0.25  # that a buyer's order is followed by another
MEAN_DELAY_DAYS = 2  # from the first exposure to an order


class Scenario(NamedTuple):
    split: dict[str, int]
    tail: str  # of order values: "lognormal" has sigma 1.2, and "pareto" has index 1.5 and so no finite variance
    conversion_rate: float = 0.03
    daily_unit_count: int = 2000


SCENARIOS = {
    "50/50": Scenario({"control": 50, "treatment": 50}, "lognormal"),
    "90/10": Scenario({"control": 90, "treatment": 10}, "lognormal"),
    "four variants": Scenario({"control": 25, "treatment": 25, "third": 25, "fourth": 25}, "lognormal"),
    "50/50, Pareto": Scenario({"control": 50, "treatment": 50}, "pareto"),
    "5/95, Pareto": Scenario({"control": 5, "treatment": 95}, "pareto"),
}


class NullOutcome(NamedTuple):
    has_difference: bool  # in either metric of any variant, which includes every false winner
    has_mismatch: bool


def simulate_equal_variants(scenario: Scenario, seed: int) -> NullOutcome:
    """Look at an A/A test on each of DAY_COUNT days, and return what any look found."""
    daily_outcomes = simulate_daily_outcomes(np.random.default_rng(seed), scenario, DAY_COUNT)
    looks = [compare_variants(outcomes, scenario.split) for outcomes in daily_outcomes]
    return NullOutcome(
        any(lift.direction for look in looks for lifts in look.lifts.values() for lift in lifts.values()),
        any(look.has_sample_ratio_mismatch for look in looks),
    )


def simulate_lift(scenario: Scenario, metric: str, seed: int) -> tuple[bool, int]:
    """Give `treatment` TARGET_LIFT in `metric`, and look once more, at the traffic that an early report asks for.

    Returns whether that look names it the leader, and the unit count.
    """
    rng = np.random.default_rng(seed)
    (pilot,) = simulate_daily_outcomes(rng, scenario._replace(daily_unit_count=PILOT_UNIT_COUNT), 1, metric)
    unit_count = compare_variants(pilot, scenario.split).required_unit_counts[metric]
    remainder = scenario._replace(daily_unit_count=max(unit_count - PILOT_UNIT_COUNT, 0))
    (later,) = simulate_daily_outcomes(rng, remainder, 1, metric)
    outcomes = {
        name: VariantOutcomes(pilot[name].unit_count + each.unit_count, np.append(pilot[name].revenues, each.revenues))
        for name, each in later.items()
    }
    return compare_variants(outcomes, scenario.split).leader == "treatment", unit_count


def simulate_daily_outcomes(
    rng: np.random.Generator, scenario: Scenario, day_count: int, lifted_metric: str | None = None
) -> list[dict[str, VariantOutcomes]]:
    """Return the outcomes up to the end of each day. A unit may order days after its exposure, and repeatedly."""
    fractions = np.array(list(scenario.split.values())) / 100
    unit_counts = rng.multinomial(scenario.daily_unit_count, fractions, day_count)
    daily_outcomes: list[dict[str, VariantOutcomes]] = [{} for _ in range(day_count)]
    for name, new_unit_counts in zip(scenario.split, unit_counts.T, strict=True):
        factors = {lifted_metric: 1 + TARGET_LIFT} if name == "treatment" else {}
        buyer_counts = rng.binomial(new_unit_counts, scenario.conversion_rate * factors.get("conversion", 1))
        exposure_days = np.arange(day_count).repeat(buyer_counts)
        buyers = np.arange(len(exposure_days)).repeat(rng.geometric(1 - REPEAT_PROBABILITY, len(exposure_days)))
        days = np.minimum(exposure_days[buyers] + rng.poisson(MEAN_DELAY_DAYS, len(buyers)), day_count - 1)
        values = (
            rng.lognormal(0, 1.2, len(buyers)) if scenario.tail == "lognormal" else 1 + rng.pareto(1.5, len(buyers))
        )
        spending = np.zeros((day_count, len(exposure_days)))
        np.add.at(spending, (days, buyers), 30 * values * factors.get("revenue", 1))
        for outcomes, unit_count, revenues in zip(
            daily_outcomes, new_unit_counts.cumsum(), spending.cumsum(0), strict=True
        ):
            outcomes[name] = VariantOutcomes(int(unit_count), revenues[revenues > 0])
    return daily_outcomes

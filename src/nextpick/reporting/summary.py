"""An experiment's verdict in plain sentences."""

from collections.abc import Iterator, Mapping
from math import ceil

from nextpick.experiments.comparison import Comparison
from nextpick.experiments.lift import TARGET_LIFT, Lift

METRIC_LABELS = {"conversion": "conversion", "revenue": "revenue per unit"}
DAY_SECONDS = 86400
MIN_EXTRAPOLATED_SECONDS = 3600  # The traffic of a shorter time says little about that of a day.


def summarize_comparison(comparison: Comparison, split: Mapping[str, float], unit: str, elapsed_seconds: float) -> str:
    """`unit` is "user" or "session". `elapsed_seconds` is the time in which the units were exposed."""
    if not 0 < split[comparison.control] < 100:
        return f"There is nothing to compare: {comparison.control} gets {split[comparison.control]:g}% of the traffic."
    if comparison.has_sample_ratio_mismatch:
        return (
            f"Sample-ratio mismatch: the {unit} counts do not fit the split, so the lifts cannot be trusted. "
            "Check that every variant's impressions are logged, and then start a new experiment."
        )
    differences = list(_describe_differences(comparison))
    if comparison.leader is None:
        return " ".join(["No variant is ahead.", *differences, *_describe_traffic(comparison, unit, elapsed_seconds)])
    if comparison.leader != comparison.control and len(comparison.lifts) > 1:
        differences.append(f"Each variant is tested against {comparison.control}, and not against the others.")
    return " ".join([f"{comparison.leader} is ahead.", *differences])


def format_lift(lift: Lift | None) -> str:
    """Return text such as `+12.0% (+3.1% to +21.5%)`."""
    if lift is None or lift.estimate is None:
        return "-"
    if lift.lower is None:
        return f"{lift.estimate:+.1%} (too little data)"
    upper = "or more" if lift.upper is None else f"to {lift.upper:+.1%}"
    return f"{lift.estimate:+.1%} ({lift.lower:+.1%} {upper})"


def _describe_differences(comparison: Comparison) -> Iterator[str]:
    for name, lifts in comparison.lifts.items():
        for metric, lift in lifts.items():
            if lift.direction:
                size = "" if lift.estimate is None or lift.lower is None else f": {format_lift(lift)}"
                yield f"{name} has {lift.direction} {METRIC_LABELS[metric]} than {comparison.control}{size}."


def _describe_traffic(comparison: Comparison, unit: str, elapsed_seconds: float) -> Iterator[str]:
    if not any(comparison.required_unit_counts.values()):
        yield "More traffic is needed. How much can be estimated after the first order."
    for metric, required_count in comparison.required_unit_counts.items():
        if required_count is None:
            continue
        goal = f"a {TARGET_LIFT:.0%} lift in {METRIC_LABELS[metric]}"
        if (missing_count := required_count - comparison.unit_count) <= 0:
            yield f"The traffic so far is enough to detect {goal}."
        elif elapsed_seconds < MIN_EXTRAPOLATED_SECONDS:
            yield f"Detecting {goal} needs about {missing_count:,} more {unit}s."
        else:
            day_count = ceil(missing_count / comparison.unit_count * elapsed_seconds / DAY_SECONDS)
            duration = "1 day" if day_count == 1 else f"{day_count:,} days"
            yield f"Detecting {goal} needs about {missing_count:,} more {unit}s ({duration} at the rate so far)."

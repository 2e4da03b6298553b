"""The report as rows of text, which the terminal and the HTML page both show."""

from collections.abc import Iterator
from datetime import datetime

from nextpick.reporting.report import ExperimentReport, Report
from nextpick.reporting.summary import format_lift

NO_IMPRESSIONS_MESSAGE = "There are no impressions. A request is logged as one if it has a `placement`."


def escape_controls(text: str) -> str:
    """Write unprintable characters as escapes, so that a name cannot control a terminal or invalidate an SVG."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def describe_period(report: Report) -> str:
    start = f"from {_format_time(report.since)}" if report.since else "of the whole history"
    end = _format_time(report.generated_at)
    return f"Impressions {start}, as of {end}. Attribution window: {report.attribution_window}."


def list_placement_rows(report: Report) -> list[dict[str, str]]:
    return [
        {
            "placement": escape_controls(name),
            "impressions": f"{placement.impression_count:,}",
            "clicks": f"{placement.click_count:,}",
            "click-through": f"{placement.click_through_rate:.2%}",
            "carts": f"{placement.cart_count:,}",
            "orders": f"{placement.order_count:,}",
            "conversion": f"{placement.conversion_rate:.2%}",
            "revenue": f"{placement.revenue:,.2f}",
        }
        for name, placement in report.placements.items()
    ]


def iter_revisions(report: Report) -> Iterator[tuple[str, ExperimentReport]]:
    """Yield each revision of each experiment with its title, the newest revision first."""
    for name, newest in report.experiments.items():
        for revision in newest, *newest.earlier_revisions:
            label = "Experiment" if revision is newest else "Earlier revision of"
            period = f"{_format_time(revision.start_time)} to {_format_time(revision.end_time)}"
            yield f"{label} {escape_controls(name)}, {period}", revision


def list_variant_rows(experiment: ExperimentReport) -> list[dict[str, str]]:
    return [
        {
            "variant": escape_controls(name),
            "split": f"{variant.percent:g}%",
            f"{experiment.unit}s": f"{variant.unit_count:,}",
            "orders": f"{variant.order_count:,}",
            "conversion": f"{variant.conversion_rate:.2%}",
            "revenue": f"{variant.revenue:,.2f}",
            f"per {experiment.unit}": f"{variant.revenue_per_unit:,.2f}",
        }
        for name, variant in experiment.variants.items()
    ]


def list_lift_rows(experiment: ExperimentReport) -> list[dict[str, str]]:
    return [
        {
            "variant": escape_controls(name),
            "lift in conversion": format_lift(variant.conversion_lift),
            "lift in revenue per unit": format_lift(variant.revenue_lift),
        }
        for name, variant in experiment.variants.items()
        if name != experiment.control
    ]


def describe_lifts(experiment: ExperimentReport) -> str:
    note = f"Lifts are relative to {escape_controls(experiment.control)}, with 95% intervals."
    if experiment.revenue_cap is None:
        return note
    return f"{note} In the lift, a {experiment.unit}'s revenue is capped at {experiment.revenue_cap:,.2f}."


def _format_time(time: datetime) -> str:
    return f"{time:%Y-%m-%d %H:%M} UTC"

"""The plots of the HTML page, as inline SVG."""

import warnings
from collections.abc import Iterable
from itertools import islice

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from nextpick.experiments.lift import Lift
from nextpick.reporting.report import ExperimentReport, Report
from nextpick.reporting.tables import escape_controls
from nextpick.utils.svg import render_svg

MAX_PLACEMENTS = 20
MAX_LABEL_LENGTH = 28
BAR_COLOR = "#0b6bcb"
DIRECTION_COLORS = {"higher": "#1a7f37", "lower": "#c62828", None: "#5b6575"}


def plot_placements(report: Report) -> str:
    """Plot the rates and the revenue of the MAX_PLACEMENTS placements with the most impressions."""
    placements = dict(islice(report.placements.items(), MAX_PLACEMENTS))
    panels = {
        "Click-through": ([each.click_through_rate for each in placements.values()], "{:.1%}"),
        "Conversion": ([each.conversion_rate for each in placements.values()], "{:.2%}"),
        "Revenue": ([each.revenue for each in placements.values()], "{:,.0f}"),
    }
    figure, axes_by_title = _create_figure(panels, placements)
    for title, (values, value_format) in panels.items():
        axes = axes_by_title[title]
        axes.bar_label(axes.barh(range(len(values)), values, 0.6, color=BAR_COLOR), fmt=value_format, padding=3)
        axes.set(xticks=[], xmargin=0.25)
        axes.spines["bottom"].set_visible(False)
    return _render_figure(figure, "placements")


def plot_lifts(experiment: ExperimentReport, id_salt: str) -> str:
    variants = {name: each for name, each in experiment.variants.items() if name != experiment.control}
    panels = {
        "Lift in conversion": [each.conversion_lift or Lift() for each in variants.values()],
        "Lift in revenue per unit": [each.revenue_lift or Lift() for each in variants.values()],
    }
    figure, axes_by_title = _create_figure(panels, variants)
    for title, lifts in panels.items():
        _draw_intervals(axes_by_title[title], lifts, is_trusted=not experiment.has_sample_ratio_mismatch)
    return _render_figure(figure, id_salt)


def _draw_intervals(axes: Axes, lifts: list[Lift], is_trusted: bool) -> None:
    values = [value for lift in lifts for value in (lift.estimate, lift.lower, lift.upper) if value is not None]
    left, right = 1.15 * min([-0.1, *values]), 1.15 * max([0.1, *values])
    axes.axvline(0, color="0.7", linewidth=1)
    for row, lift in enumerate(lifts):
        color = DIRECTION_COLORS[lift.direction if is_trusted else None]
        # An unbounded interval runs to the edge of the plot.
        bounds = left if lift.lower is None else lift.lower, right if lift.upper is None else lift.upper
        axes.plot(bounds, (row, row), color=color, linewidth=2, linestyle=":" if lift.upper is None else "-")
        if lift.estimate is not None:
            axes.plot(lift.estimate, row, "o", color=color)
    axes.set_xlim(left, right)
    axes.xaxis.set(major_locator=MaxNLocator(7), major_formatter=PercentFormatter(1, decimals=0))


def _create_figure(titles: Iterable[str], names: Iterable[str]) -> tuple[Figure, dict[str, Axes]]:
    """Return a figure with a panel for each of `titles`, and a row for each of `names`."""
    titles, labels = list(titles), [_shorten_label(escape_controls(name)) for name in names]
    figure = Figure((11, 0.9 + 0.35 * len(labels)), layout="constrained")
    axes_by_title = dict(zip(titles, figure.subplots(1, len(titles), sharey=True), strict=True))
    for title, axes in axes_by_title.items():
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set_yticks(range(len(labels)), labels, parse_math=False)  # A name may contain dollar signs.
        axes.set_ylim(len(labels) - 0.5, -0.5)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, axes_by_title


def _shorten_label(label: str) -> str:
    return label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 1]}…"


def _render_figure(figure: Figure, id_salt: str) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")  # The browser draws the text with its fonts.
        return render_svg(figure, id_salt)

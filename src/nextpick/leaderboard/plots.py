"""The report's plots, as inline SVG."""

from collections.abc import Iterator
from itertools import cycle, product
from math import isfinite
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from nextpick.evaluation.metric_set import FALSE_POSITIVE_RATES
from nextpick.leaderboard.results import Leaderboard, LeaderboardRow
from nextpick.utils.svg import render_svg

LINE_STYLES = ("-", "o"), ("--", "s"), (":", "^")  # each with its marker
MIN_COST = 0.001  # a logarithmic axis has no 0
MAX_LEGEND_ROWS = 16


def render_plots(leaderboard: Leaderboard) -> dict[str, str]:
    """Return the SVG of each plot that has data, by title."""
    plots = {} if leaderboard.task == "rating" else {"Recall by list length": _plot_recall_curves(leaderboard)}
    plots["ROC"] = _plot_roc_curves(leaderboard)
    plots["Accuracy against training time"] = _plot_costs(leaderboard, "train_seconds", "training time, seconds")
    plots["Accuracy against serving time"] = _plot_costs(leaderboard, "serve_ms", "latency, milliseconds")
    return {title: _render_svg(axes, title) for title, axes in plots.items() if _count_series(axes)}


def _plot_recall_curves(leaderboard: Leaderboard) -> Axes:
    axes = _create_axes("M", "recall@M")
    for row, style in _iter_row_styles(leaderboard):
        recalls = row.metric_set.recall_curve
        axes.plot(np.arange(1, len(recalls) + 1), recalls, markevery=[-1], **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_ylim(bottom=0)
    return axes


def _plot_roc_curves(leaderboard: Leaderboard) -> Axes:
    axes = _create_axes("false positive rate", "true positive rate")
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
    for row, style in _iter_row_styles(leaderboard):
        if np.isfinite(row.metric_set.roc_curve).all():
            axes.plot(FALSE_POSITIVE_RATES, row.metric_set.roc_curve, markersize=0, **style)
    return axes


def _plot_costs(leaderboard: Leaderboard, cost_name: str, x_label: str) -> Axes:
    axes = _create_axes(x_label, leaderboard.sort_metric)
    for row, style in _iter_row_styles(leaderboard):
        if cost_name in row.costs:
            cost, estimate = max(row.costs[cost_name], MIN_COST), row.metric_set.metrics[leaderboard.sort_metric]
            axes.errorbar(cost, estimate.value, estimate.margin if isfinite(estimate.margin) else None, **style)
    axes.set_xscale("log")
    min_cost, max_cost = axes.get_xlim()
    axes.set_xlim(min_cost / 1.5, max_cost * 1.5)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max_cost < 100 * min_cost else (1,)))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    return axes


def _iter_row_styles(leaderboard: Leaderboard) -> Iterator[tuple[LeaderboardRow, dict[str, Any]]]:
    """Yield each row with a style that is the same in every plot."""
    styles = cycle(product(LINE_STYLES, colormaps["tab10"](range(10))))
    for row, ((line_style, marker), color) in zip(leaderboard.rows, styles, strict=False):
        yield row, {"label": row.name, "color": color, "linestyle": line_style, "marker": marker}


def _create_axes(x_label: str, y_label: str) -> Axes:
    axes = Figure((6.4, 4.2), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    return axes


def _count_series(axes: Axes) -> int:
    _, labels = axes.get_legend_handles_labels()
    return len(labels)


def _render_svg(axes: Axes, id_salt: str) -> str:
    figure, column_count = axes.get_figure(root=True), 1 + (_count_series(axes) - 1) // MAX_LEGEND_ROWS
    assert figure
    figure.legend(loc="outside right upper", frameon=False, fontsize="small", ncols=column_count)
    return render_svg(figure, id_salt)

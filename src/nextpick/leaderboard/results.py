"""The results of `evaluate`: a row of metrics and costs for each feed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import isfinite

from nextpick.evaluation.metric_set import MetricSet
from nextpick.evaluation.splits import Task

MAIN_METRICS = {
    "next": ("recall", "mrr"),
    "stream": ("recall", "mrr"),
    "last": ("recall", "ndcg"),
    "basket": ("recall", "mrr"),
    "topn": ("precision", "recall", "ndcg"),
    "rating": ("rmse", "mae", "auc"),
}
MAX_LISTED_HOURS = 24  # in a table; JSON has all


@dataclass(frozen=True)
class LeaderboardRow:
    name: str
    metric_set: MetricSet
    costs: dict[str, float]

    def format_value(self, key: str) -> str:
        """Format the cost `key`, or the metric `key` with its confidence interval."""
        if key in self.costs:
            return f"{self.costs[key]:g}"
        if (estimate := self.metric_set.metrics.get(key)) is None or not isfinite(estimate.value):
            return "-"
        if isinstance(estimate.value, int):
            return str(estimate.value)
        return f"{estimate.value:.4f}" + (f" ±{estimate.margin:.4f}" if isfinite(estimate.margin) else "")


class Leaderboard:
    def __init__(self, task: Task, cutoffs: Sequence[int], case_count: int) -> None:
        self.task, self.cutoffs, self.case_count = task, cutoffs, case_count
        self.sort_metric = self.get_main_metrics(max(cutoffs))[0]
        self.rows: list[LeaderboardRow] = []  # best first
        self.skipped: dict[str, str] = {}  # the feeds for which the data is insufficient, with the reasons
        self.failed: dict[str, str] = {}

    def get_main_metrics(self, k: int) -> list[str]:
        return [name if self.task == "rating" else f"{name}@{k}" for name in MAIN_METRICS[self.task]]

    def add_row(self, row: LeaderboardRow) -> None:
        self.rows.append(row)
        self.rows.sort(key=lambda row: row.metric_set.metrics[self.sort_metric].value, reverse=self.task != "rating")

    def tabulate_hours(self) -> list[dict[str, str]]:
        """Return a table of each row's `sort_metric` in the first hours. It is empty unless the task is `stream`."""
        table: dict[int, dict[str, str]] = {}
        for row in self.rows:
            for hour, metrics in islice(row.metric_set.hourly_metrics.items(), MAX_LISTED_HOURS):
                columns = table.setdefault(hour, {"hour": str(hour), "cases": str(metrics["cases"])})
                columns[row.name] = f"{metrics[self.sort_metric]:.4f}"
        return list(table.values())

    def to_dict(self) -> Mapping[str, dict[str, float]]:
        """Return each row's finite values, as `--json` prints them. `NAME_ci95` is the margin of the metric `NAME`."""
        rows = {}
        for row in self.rows:
            values: dict[str, float] = {}
            for name, estimate in row.metric_set.metrics.items():
                values |= {name: estimate.value, f"{name}_ci95": estimate.margin}
            finite_values = {name: round(value, 5) for name, value in values.items() if isfinite(value)}
            rows[row.name] = finite_values | {"cases": self.case_count} | row.costs
            for hour, metrics in row.metric_set.hourly_metrics.items():
                rows[row.name] |= {f"{name}_hour_{hour}": value for name, value in metrics.items()}
        return rows

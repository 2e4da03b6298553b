"""The leaderboard as one HTML page that needs no script and no network."""

from collections.abc import Mapping
from importlib.resources import files
from itertools import chain

from jinja2 import Environment, StrictUndefined

from nextpick.leaderboard.definitions import define_columns
from nextpick.leaderboard.plots import render_plots
from nextpick.leaderboard.results import Leaderboard

COSTS = ["train_seconds", "serve_ms", "answers_per_second", "release_mb"]
CONFUSION_MATRIX = ["threshold", "true_positives", "false_positives", "false_negatives", "true_negatives"]
ACCURACY_METRICS = "precision", "recall", "f1", "hit_ratio", "mrr", "map", "ndcg"
BEYOND_ACCURACY_METRICS = "coverage", "novelty", "diversity", "utility"


def render_report(leaderboard: Leaderboard, parameters: Mapping[str, object]) -> str:
    """Render the page. `parameters` describe the run. All text is escaped, and only the plots are markup."""
    source = (files("nextpick.leaderboard") / "report.html").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True).from_string(source)
    tables, plots = _list_table_columns(leaderboard), render_plots(leaderboard)
    definitions = define_columns(leaderboard.task, chain(*tables.values(), COSTS))
    return template.render(
        leaderboard=leaderboard, parameters=parameters, tables=tables, plots=plots, costs=COSTS, definitions=definitions
    )


def _list_table_columns(leaderboard: Leaderboard) -> dict[str, list[str]]:
    """Return the columns of each table after the first, by title."""
    if leaderboard.task == "rating":
        return {"Errors": ["rmse", "mse", "mae"], "Likes and dislikes": ["accuracy", "auc", *CONFUSION_MATRIX]}
    tables = {}
    for k in leaderboard.cutoffs:
        tables[f"Accuracy at {k}"] = [f"{name}@{k}" for name in ACCURACY_METRICS]
        tables[f"Beyond accuracy at {k}"] = [f"{name}@{k}" for name in BEYOND_ACCURACY_METRICS]
    return tables | {"All items": ["auc"]}

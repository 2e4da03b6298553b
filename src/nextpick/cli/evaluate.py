"""`nextpick evaluate`."""

import json
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options, with_side_feature_options
from nextpick.cli.options import EXISTING_FILE, parse_comma_list, require_extras, with_settings
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.metadata import SideFeatures
from nextpick.utils.progress import print_table, show_progress_bar

if TYPE_CHECKING:
    from nextpick.evaluation.splits import Task
    from nextpick.leaderboard.results import Leaderboard

log = logging.getLogger(__name__)


@click.command()
@click.option("--events", type=EXISTING_FILE, required=True, help="The event log to train on.")
@click.option("--test", type=EXISTING_FILE, help="The event log to test on.  [default: the newest events]")
@click.option("--models", default="", metavar="A,B", help="Models or feeds, or `all`.  [default: by task]")
@click.option("--k", "cutoffs", type=click.IntRange(1, 500), multiple=True, default=[20], help="List length.")
@click.option(
    "--task",
    type=click.Choice(["next", "stream", "last", "basket", "topn", "rating"]),
    help="What to predict.  [default: next, unless the models and the log imply another task]",
)
@click.option("--min-prefix", type=click.IntRange(1), help="Events that must precede a case of `next`.  [default: 1]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option(
    "--report",
    "report_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Also write an HTML page with every metric and plots.",
)
@with_settings(
    "exclude",
    "positive_from",
    "levels",
    "negative_types",
    "passive_types",
    "session_timeout",
    "search",
    "device",
    "seed",
)
@with_event_file_options
@with_side_feature_options
def evaluate(
    settings: Settings,
    open_file: FileOpener,
    side_features: SideFeatures,
    events: Path,
    test: Path | None,
    models: str,
    cutoffs: tuple[int, ...],
    task: Task | None,
    min_prefix: int | None,
    as_json: bool,
    report_path: Path | None,
) -> None:
    """Train models and compare them with a baseline, through the exported graphs and the serving pipeline."""
    if min_prefix and task not in (None, "next"):
        raise click.UsageError(f"--min-prefix is for the task next, not {task}.")
    if report_path and not (report_path.parent.is_dir() and os.access(report_path.parent, os.W_OK)):
        raise click.BadParameter(f"cannot write in the directory {report_path.parent}", param_hint="--report")
    require_extras("train")
    from nextpick.data.event_labels import drop_passive_events
    from nextpick.evaluation.evaluator import Evaluator
    from nextpick.evaluation.overlap import check_overlap
    from nextpick.evaluation.splits import split_events
    from nextpick.leaderboard.runner import run_leaderboard
    from nextpick.leaderboard.tasks import DEFAULT_FEEDS, infer_task, select_feeds
    from nextpick.training.params import validate_feeds

    names, event_frame = parse_comma_list(models), drop_passive_events(open_file(events).read_events(), settings)
    task = task or ("next" if min_prefix else infer_task(event_frame, names, settings))
    names = names or [DEFAULT_FEEDS[task]]
    validate_feeds(feeds := select_feeds(task, names, settings))
    test_frame = drop_passive_events(open_file(test).read_events(), settings) if test else None
    if test_frame is not None:
        check_overlap(event_frame, test_frame)
    split = split_events(task, event_frame, test_frame, settings.session_timeout, settings.create_event_types())
    del event_frame, test_frame
    evaluator = Evaluator(task, split, side_features, settings, sorted(set(cutoffs)), min_prefix or 1)
    log.info("Task %s: %d events to train on, %d cases", task, split.train.height, len(evaluator.cases))
    with show_progress_bar() as on_progress:
        leaderboard = run_leaderboard(evaluator, feeds, on_progress)
    if as_json:
        click.echo(json.dumps(leaderboard.to_dict(), allow_nan=False))
    elif leaderboard.rows:
        _print_leaderboard(leaderboard)
    if report_path:
        from nextpick.leaderboard.report import render_report

        parameters = {"events": events.name, "test": test.name if test else "the newest events", "seed": settings.seed}
        report_path.write_text(render_report(leaderboard, parameters), "utf-8", "replace")
    # Insufficient data fails the command only for a model that it names, and not for one that `all` includes.
    if unscored := [*leaderboard.failed, *(name for name in leaderboard.skipped if name in names)]:
        raise NextpickError(f"Could not score {', '.join(unscored)}.")


def _print_leaderboard(leaderboard: Leaderboard) -> None:
    """Print one table for each cutoff, so that each fits a terminal."""
    for index, k in enumerate(leaderboard.cutoffs[-1:] if leaderboard.task == "rating" else leaderboard.cutoffs):
        if index:
            click.echo()
        costs = {"train s": "train_seconds", "serve ms": "serve_ms"} if k == leaderboard.cutoffs[-1] else {}
        columns = ({name: name for name in leaderboard.get_main_metrics(k)} | costs).items()
        rows = leaderboard.rows
        print_table([{"model": row.name} | {title: row.format_value(key) for title, key in columns} for row in rows])
    if hours := leaderboard.tabulate_hours():
        click.echo(f"\n{leaderboard.sort_metric} by hour")
        print_table(hours)

"""`nextpick tune`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options, with_side_feature_options
from nextpick.cli.options import EXISTING_FILE, interrupt_on_signals, parse_comma_list, require_extras, with_settings
from nextpick.cli.train import MODEL_SETTINGS
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.metadata import SideFeatures
from nextpick.utils.progress import show_progress_bar

if TYPE_CHECKING:
    from nextpick.evaluation.splits import Task

log = logging.getLogger(__name__)


@click.command()
@click.option("--events", type=EXISTING_FILE, required=True, help="The event log to train and validate on.")
@click.option("--models", required=True, metavar="A,B", help="Models or feeds. Each has its own search.")
@click.option("--trials", "trial_count", type=click.IntRange(1), default=20, show_default=True, help="For each search.")
@click.option(
    "--task",
    type=click.Choice(["next", "last", "basket", "topn", "rating"]),
    help="What to predict, as in `evaluate`.  [default: next, unless the models and the log imply another task]",
)
@click.option("--k", "cutoff", type=click.IntRange(1, 500), default=20, show_default=True, help="List length.")
@with_settings("exclude", *MODEL_SETTINGS)
@with_event_file_options
@with_side_feature_options
def tune(
    settings: Settings,
    open_file: FileOpener,
    side_features: SideFeatures,
    events: Path,
    models: str,
    trial_count: int,
    task: Task | None,
    cutoff: int,
) -> None:
    """Search hyperparameters on validation data, and print the best as lines for nextpick.toml.

    It ignores the newest events, on which `evaluate` tests. Ctrl-C ends the search and prints the best so far.
    """
    if not (names := parse_comma_list(models)):
        raise click.BadParameter("expected the name of a model or a feed", param_hint="--models")
    require_extras("train")
    from nextpick.data.event_labels import drop_passive_events
    from nextpick.evaluation.evaluator import Evaluator
    from nextpick.leaderboard.tasks import infer_task, select_feeds
    from nextpick.training.feed_selection import resolve_feeds
    from nextpick.training.job import InsufficientDataError
    from nextpick.training.params import validate_feeds
    from nextpick.tuning.search import HyperparameterSearch, split_for_tuning
    from nextpick.tuning.settings_lines import format_settings_lines

    validate_feeds(feeds := resolve_feeds(settings, names))
    event_frame = drop_passive_events(open_file(events).read_events(), settings)
    task = task or infer_task(event_frame, names, settings)
    suitable_feeds = select_feeds(task, names, settings)
    split = split_for_tuning(task, event_frame, settings.session_timeout, settings.create_event_types())
    del event_frame
    evaluator = Evaluator(task, split, side_features, settings, [cutoff])
    searches = [HyperparameterSearch(name, feed, evaluator) for name, feed in feeds.items() if name in suitable_feeds]
    log.info("Task %s: %d events to train on, %d validation cases", task, split.train.height, len(evaluator.cases))
    interrupt_on_signals()
    try:
        with show_progress_bar() as on_progress:
            for search in searches:
                try:
                    search.run_trials(trial_count, on_progress)
                except InsufficientDataError as error:
                    log.error("Left out %s: %s", search.name, error)
    except KeyboardInterrupt:
        log.warning("Interrupted; printing the best of the finished trials")
        searches = [search for search in searches if search.results] or searches
    for search in searches:
        if search.results:
            click.echo(format_settings_lines(search, settings))
    # As in `evaluate`, a model that only `all` includes may lack its data.
    if untuned := [search.name for search in searches if not search.results and search.name in names]:
        raise NextpickError(f"No trial of {', '.join(untuned)} finished successfully.")

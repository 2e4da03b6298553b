"""`nextpick train`."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options, with_side_feature_options
from nextpick.cli.options import (
    EXISTING_FILE,
    KAFKA_SETTINGS,
    interrupt_on_signals,
    parse_comma_list,
    require_extras,
    with_settings,
)
from nextpick.config.settings import Duration, Settings
from nextpick.errors import NextpickError, ReleaseRejected
from nextpick.records.metadata import SideFeatures
from nextpick.utils.progress import show_progress_bar

if TYPE_CHECKING:
    from nextpick.training.results import RoundResult

log = logging.getLogger(__name__)

MODEL_SETTINGS = "session_timeout", "levels", "negative_types", "passive_types", "positive_from", "device", "seed"
ROUND_SETTINGS = "train_window", "scratch_every", "retention", "gate_sessions"
ROLLOUT_SETTINGS = "rollout", "canary_percent", "canary_time", "keep_releases"


@click.command()
@click.option("--events", type=EXISTING_FILE, help="Train on this event log alone, with no Kafka and no rollout.")
@click.option(
    "--models",
    default="",
    metavar="A,B",
    help="Models or feeds, or `all`.  [default: all; with --events, the configured feeds]",
)
@click.option("--every", type=Duration.parse, metavar="TIME", help="Keep running, and train at this interval.")
@with_settings(*KAFKA_SETTINGS, "store", *MODEL_SETTINGS, *ROUND_SETTINGS, *ROLLOUT_SETTINGS)
@with_event_file_options
@with_side_feature_options
def train(
    settings: Settings,
    open_file: FileOpener,
    side_features: SideFeatures,
    events: Path | None,
    models: str,
    every: float | None,
) -> None:
    """Train, export, check and store releases, and print their ids.

    Without --events it brings the history up to date, trains on that, and rolls out what passes the gate.
    """
    if events and every:
        raise click.UsageError("--every trains on the history. Add the file to it with `nextpick import`.")
    require_extras("train")
    from nextpick.storage.object_store import ObjectStore
    from nextpick.training.feed_selection import ALL_MODELS, plan_training

    names = parse_comma_list(models) or (list(settings.get_served_feeds()) if events else [ALL_MODELS])
    feeds = plan_training(settings, names)
    ObjectStore(settings.store).list_directory("feeds")  # an unreachable store should fail now, not after training
    from nextpick.data.session_chunks import spill_events
    from nextpick.training.feed_groups import train_feeds
    from nextpick.training.params import validate_feeds
    from nextpick.training.scheduler import TrainingScheduler

    validate_feeds(feeds)
    interrupt_on_signals()
    with show_progress_bar() as on_progress:
        if events:
            results = []
            for result in train_feeds(
                feeds, spill_events(open_file(events).iter_chunks()), side_features, settings, on_progress
            ):
                _report_result(result)
                results.append(result)
        else:
            scheduler = TrainingScheduler(feeds, side_features, settings, on_progress, _report_result)
            if every:
                with suppress(KeyboardInterrupt):
                    asyncio.run(scheduler.run_periodically(every))
                return
            results = asyncio.run(scheduler.run_once())
    is_explicit = bool(models) and ALL_MODELS not in names
    _raise_on_failure(results, feeds if is_explicit else settings.get_served_feeds(), is_explicit)


def _report_result(result: RoundResult) -> None:
    from nextpick.training.results import Failed, Rejected, Released, Skipped

    match result:
        case Released(feed_name, release_id, status) | Rejected(feed_name, release_id, status):
            log.info("Release %s of %s is %s: %s", release_id, feed_name, status.state, status.reason)
            if isinstance(result, Released):
                print(release_id, flush=True)
        case Skipped(feed_name, reason, has_insufficient_data=True):
            log.info("Feed %s is left out: %s", feed_name, reason)
        case Skipped(feed_name, reason):
            log.info("Skipped this round of %s: %s", feed_name, reason)
        case Failed(feed_name, reason):
            log.error("Feed %s failed: %s", feed_name, reason)


def _raise_on_failure(results: Sequence[RoundResult], required_feeds: Collection[str], is_explicit: bool) -> None:
    """Insufficient data is a failure only if --models names the feed (`is_explicit`), or if nothing was trained."""
    from nextpick.training.results import Failed, Rejected, Released, Skipped

    if failed := [result.feed_name for result in results if isinstance(result, Failed)]:
        raise NextpickError(f"Could not train {', '.join(failed)}.")
    required = [result for result in results if result.feed_name in required_feeds]
    if rejected := [result.feed_name for result in required if isinstance(result, Rejected)]:
        raise ReleaseRejected(f"The new release of {', '.join(rejected)} was rejected or rolled back.")
    skipped = [result.feed_name for result in required if isinstance(result, Skipped) and result.has_insufficient_data]
    if skipped and (is_explicit or not any(isinstance(result, Released | Rejected) for result in results)):
        raise NextpickError(f"The data is insufficient to train {', '.join(skipped)}.")

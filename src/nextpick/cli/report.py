"""`nextpick report`: what each placement earned, and the results of experiments."""

import asyncio
import logging
import os
import time
from contextlib import suppress
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from nextpick.cli.options import KAFKA_SETTINGS, require_extras, with_settings
from nextpick.config.settings import Duration, Settings
from nextpick.records.events import BadEvent, parse_timestamp
from nextpick.utils.progress import print_table

if TYPE_CHECKING:
    from nextpick.reporting.report import Report
    from nextpick.storage.object_store import ObjectStore

log = logging.getLogger(__name__)


def parse_start_time(text: str) -> float:
    """Return the epoch time of a date, a timestamp, or a duration with a unit, which counts back from now."""
    if text[-1:].isalpha():
        with suppress(ValueError):
            return max(0.0, time.time() - Duration.parse(text))
    with suppress(ValueError):  # As a timestamp, 20270131 would be a day in 1970.
        return parse_timestamp(date.fromisoformat(text).isoformat())
    try:
        return parse_timestamp(text)
    except BadEvent:
        raise ValueError(
            f"Expected a duration such as 7d, a date such as 2027-01-31 or a timestamp, got {text!r}"
        ) from None


@click.command()
@click.option(
    "--since",
    type=parse_start_time,
    metavar="TIME",
    help="Only the impressions from a date or time on (UTC), or of the last 24h or 7d.  [default: all]",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
@click.option("--html", "html_path", type=click.Path(dir_okay=False, path_type=Path), help="Also write an HTML page.")
@with_settings(*KAFKA_SETTINGS, "store", "attribution_window", "session_timeout")
def report(settings: Settings, since: float | None, as_json: bool, html_path: Path | None) -> None:
    """Update the history, and report clicks, orders and revenue by placement and by experiment."""
    if html_path and not (html_path.parent.is_dir() and os.access(html_path.parent, os.W_OK)):
        raise click.BadParameter(f"cannot write in the directory {html_path.parent}", param_hint="--html")
    require_extras("train" if html_path else "serving")
    from nextpick.reporting.builder import build_report
    from nextpick.storage.object_store import ObjectStore

    store = ObjectStore(settings.store)
    group_ids = asyncio.run(_read_kafka(store, settings))
    result = build_report(store, settings, since, group_ids)
    if as_json:
        click.echo(msgspec.json.encode(result))
    else:
        _print_report(result)
    if html_path:
        from nextpick.reporting.page import render_page

        html_path.write_text(render_page(result), "utf-8")


async def _read_kafka(store: ObjectStore, settings: Settings) -> dict[str, str | None]:
    """Update the history, and return the group ids in the items topic."""
    from nextpick.storage.history import History
    from nextpick.streams.ingest.history_update import update_history
    from nextpick.streams.ingest.metadata_topics import read_group_ids
    from nextpick.streams.kafka.connections import BrokerUnavailableError

    try:
        await update_history(History(store), settings)
        return await read_group_ids(settings)
    except BrokerUnavailableError as error:
        if not store.exists():
            raise
        log.warning("The report lacks what has not been copied from Kafka yet: %s", error)
        return {}


def _print_report(result: Report) -> None:
    from nextpick.reporting import tables

    click.echo(f"{tables.describe_period(result)}\n")
    if not result.placements:
        click.echo(tables.NO_IMPRESSIONS_MESSAGE)
        return
    print_table(tables.list_placement_rows(result))
    for title, experiment in tables.iter_revisions(result):
        click.echo(f"\n{title}")
        print_table(tables.list_variant_rows(experiment))
        if lift_rows := tables.list_lift_rows(experiment):
            click.echo(f"\n{tables.describe_lifts(experiment)}")
            print_table(lift_rows)
        click.echo(f"\n{tables.escape_controls(experiment.summary)}")

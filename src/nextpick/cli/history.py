"""`nextpick history`: inspect and correct the stored events."""

import json
import time
from typing import TYPE_CHECKING, Any

import click

from nextpick.cli.options import require_extras, with_settings
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.utils.progress import print_table

if TYPE_CHECKING:
    import polars as pl

    from nextpick.storage.history import History
    from nextpick.storage.object_store import ObjectStore


@click.group()
def history() -> None:
    """Inspect the events that training uses, and remove imports."""


@history.command("stats")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object.")
@with_settings("store", "train_window", "retention", "session_timeout")
def print_stats(settings: Settings, as_json: bool) -> None:
    """Show the event and impression counts, the time range and each import. Kafka is not read."""
    stats = _compute_stats(_open_history(settings), settings)
    if as_json:
        click.echo(json.dumps(stats))
        return
    imports = stats.pop("imports")
    for name, value in stats.items():
        click.echo(f"{name:<29}{'-' if value is None else value}")
    if imports:
        click.echo("\nImports:")
        print_table([{name: "-" if value is None else value for name, value in row.items()} for row in imports])


@history.command("remove")
@click.argument("import_id")
@with_settings("store")
def delete_import(settings: Settings, import_id: str) -> None:
    """Delete the events of one import. `history stats` lists the ids."""
    event_history = _open_history(settings)
    from nextpick.storage.history_imports import remove_import

    event_count = remove_import(event_history, import_id)
    click.echo(f"Removed {event_count} events. Releases keep what they learned from them until trained from scratch.")


@history.command("set-prefix")
@click.argument("new_prefix", metavar="PREFIX")
@with_settings("store")
def set_prefix(settings: Settings, new_prefix: str) -> None:
    """Continue the history with the events of another prefix, after a deployment has been renamed."""
    event_history = _open_history(settings)
    from nextpick.storage.impressions import ImpressionHistory

    for each_history in event_history, ImpressionHistory(event_history.store):
        each_history.set_prefix(new_prefix)
    click.echo(f"The history in {settings.store} now continues with the events of prefix {new_prefix}")


def _open_history(settings: Settings) -> History:
    require_extras("serving")
    from nextpick.storage.history import History
    from nextpick.storage.object_store import ObjectStore

    if not (store := ObjectStore(settings.store)).exists():
        raise NextpickError(f"There is no store at {settings.store}. Name it with --store.")
    (event_history := History(store)).refresh()
    return event_history


def _compute_stats(event_history: History, settings: Settings) -> dict[str, Any]:
    import polars as pl

    from nextpick.data.event_files import EFFECTIVE_TIME
    from nextpick.data.session_chunks import sessionize_chunks, truncate_long_sessions
    from nextpick.storage.duplicates import find_duplicates

    retained = event_history.spill_events(settings.train_window).filter(
        time.time() - settings.retention <= EFFECTIVE_TIME
    )
    training_event_count = truncate_long_sessions(sessionize_chunks(retained, settings)).height
    events = event_history.read_stored_events()
    events = events.select("entry", time=EFFECTIVE_TIME, is_duplicate=find_duplicates(events))
    events_by_entry = events.partition_by("entry", as_dict=True)
    no_events = pl.DataFrame(schema=events.schema)
    return _summarize_events(events) | {
        "training_event_count": training_event_count,
        "unreadable_count": event_history.state.unreadable_count,
        "ignored_count": event_history.state.ignored_count,
        "lost_count": event_history.state.lost_count,
        **_summarize_impressions(event_history.store),
        "imports": [
            {"id": record.id, "file": record.file_name or None}
            | _summarize_events(events_by_entry.get((record.entry_number,), no_events))
            for record in sorted(event_history.state.imports.values(), key=lambda record: record.entry_number)
        ],
    }


def _summarize_impressions(store: ObjectStore) -> dict[str, Any]:
    import polars as pl

    from nextpick.storage.impressions import ImpressionHistory, scan_impressions

    (impressions := ImpressionHistory(store)).refresh()
    return {
        "impression_count": scan_impressions(store).select(pl.len()).collect(engine="streaming").item(),
        "unreadable_impression_count": impressions.state.unreadable_count,
        "lost_impression_count": impressions.state.lost_count,
    }


def _summarize_events(events: pl.DataFrame) -> dict[str, Any]:
    from nextpick.storage.training_window import format_time

    times, duplicate_count = events["time"].to_numpy(), events["is_duplicate"].sum()
    return {
        "start_time": format_time(times.min()) if len(times) else None,
        "end_time": format_time(times.max()) if len(times) else None,
        "event_count": events.height - duplicate_count,
        "duplicate_count": duplicate_count,
    }

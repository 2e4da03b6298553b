"""`nextpick send`."""

import asyncio
from collections.abc import Iterable
from pathlib import Path

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options
from nextpick.cli.options import EXISTING_FILE, KAFKA_SETTINGS, with_settings
from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent
from nextpick.records.item_updates import DEFAULT_MAX_REMOVED_PERCENT, ItemUpdates, RemovalLimitError
from nextpick.records.metadata import Metadata


@click.command()
@click.argument("file", type=EXISTING_FILE)
@click.option("--to", type=click.Choice(["events", "items", "users"]), default="events", help="The topic to send to.")
@click.option("--rate", type=click.FloatRange(0, min_open=True), metavar="N", help="Records per second.")
@click.option("--replace", is_flag=True, help="Write whole items, instead of merging into the stored records.")
@click.option("--snapshot", is_flag=True, help="Also withdraw the items that the file lacks.")
@click.option(
    "--max-removed",
    type=lambda text: float(text.removesuffix("%")),
    metavar="PERCENT",
    help=f"Refuse a snapshot that withdraws more of the items. The default is {DEFAULT_MAX_REMOVED_PERCENT:g}.",
)
@with_settings(*KAFKA_SETTINGS)
@with_event_file_options
def send(
    settings: Settings,
    open_file: FileOpener,
    file: Path,
    to: str,
    rate: float | None,
    replace: bool,
    snapshot: bool,
    max_removed: float | None,
) -> None:
    """Send a file's events, items or users to Kafka, in the file's order. Items are merged into the stored ones."""
    from nextpick.data.metadata_files import read_metadata
    from nextpick.streams.kafka.sending import send_event_frames, send_metadata

    if to != "items" and (replace or snapshot):
        raise click.UsageError("--replace and --snapshot require --to items.")
    if max_removed is not None and not snapshot:
        raise click.UsageError("--max-removed requires --snapshot.")
    if to == "events":
        click.echo(f"Sent {asyncio.run(send_event_frames(open_file(file).iter_chunks(), settings, rate))} events")
    elif to == "users":
        users = read_metadata(open_file(file), "user")
        click.echo(f"Sent {asyncio.run(send_metadata(users, 'user', settings, rate))} users")
    else:
        max_removed = DEFAULT_MAX_REMOVED_PERCENT if max_removed is None else max_removed
        updates = ItemUpdates(replace=replace, snapshot=snapshot, max_removed=max_removed)
        _send_items(read_metadata(open_file(file), "item"), updates, settings, rate)


def _send_items(items: Iterable[Metadata], updates: ItemUpdates, settings: Settings, rate: float | None) -> None:
    from nextpick.streams.kafka.item_writer import send_item_updates

    # Read the whole file first, so that an invalid row leaves the topic unchanged.
    for item in items:
        try:
            updates.add_metadata(item)
        except BadEvent as error:
            raise NextpickError(f"Cannot send the item {item['item_id']}: {error}.") from None
    item_count = len(updates.values_by_key)
    try:
        changes = asyncio.run(send_item_updates(updates, settings, rate))
    except RemovalLimitError as error:
        raise NextpickError(f"{error} If the file is complete, raise --max-removed.") from None
    click.echo(
        f"Sent {item_count} items: {changes.added} added, {changes.updated} updated, {changes.unchanged} unchanged, "
        f"{changes.withdrawn} withdrawn"
    )
    if skipped_ids := changes.skipped_ids:
        click.echo(
            f"Skipped {len(skipped_ids)} of them, such as {', '.join(skipped_ids[:3])}: they are withdrawn, or their "
            "merged records would be invalid. Use --replace to write them.",
            err=True,
        )

"""`nextpick import`."""

from pathlib import Path

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options
from nextpick.cli.options import EXISTING_FILE, interrupt_on_signals, require_extras, with_settings
from nextpick.config.settings import Settings


@click.command("import")
@click.argument("file", type=EXISTING_FILE)
@with_settings("store")
@with_event_file_options
def import_events(settings: Settings, open_file: FileOpener, file: Path) -> None:
    """Add past events to the history. Nothing is sent to Kafka."""
    require_extras("serving")
    from nextpick.storage.history import History
    from nextpick.storage.history_imports import import_file
    from nextpick.storage.object_store import ObjectStore

    interrupt_on_signals()
    history = History(ObjectStore(settings.store))
    history.refresh()
    previous_imports = dict(history.state.imports)
    if not (event_count := import_file(history, open_file(file))):
        click.echo(f"The history already holds {file}; nothing changed")
        return
    click.echo(f"Imported {event_count} events")
    for checksum, previous in previous_imports.items():
        if history.state.imports.get(checksum, previous).read_options != previous.read_options:
            click.echo(f"They replace import {previous.id} of this file, which had another --map, --columns or mapping")

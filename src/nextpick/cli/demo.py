"""`nextpick demo`."""

from contextlib import suppress
from pathlib import Path

import click

from nextpick.cli.file_options import FileOpener, with_event_file_options
from nextpick.cli.options import EXISTING_FILE, interrupt_on_signals, require_extras, with_settings
from nextpick.config.settings import Duration, Settings


@click.command()
@click.option("--events", type=EXISTING_FILE, help="An event log: train on its earlier part and replay the rest.")
@click.option(
    "--duration",
    type=Duration.parse,
    default="60",
    metavar="SECONDS",
    help="How long to send traffic. Clicks on the dashboard keep the demo open.  [default: 60]",
)
@with_settings("count", "exclude", "device", "seed", "session_timeout")
@with_event_file_options
def demo(settings: Settings, open_file: FileOpener, events: Path | None, duration: float) -> None:
    """Run everything locally: Kafka, training, a worker, traffic and a model update."""
    require_extras("broker", "worker", "train")
    from nextpick.demo.runner import run_demo

    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        run_demo(settings, open_file(events) if events else None, duration)

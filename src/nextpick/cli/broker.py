"""`nextpick broker`."""

from contextlib import ExitStack, suppress
from pathlib import Path

import click

from nextpick.cli.options import interrupt_on_signals, require_extras, with_settings
from nextpick.config.settings import Settings


@click.command()
@click.option("--port", type=click.IntRange(1, 65535), default=9092, show_default=True)
@click.option(
    "--data",
    type=click.Path(file_okay=False, path_type=Path),
    default="./nextpick-kafka",
    show_default=True,
    help="Directory that keeps the topics between runs.",
)
@with_settings("maven_url")
def broker(settings: Settings, port: int, data: Path) -> None:
    """Run one Apache Kafka node on loopback, for development and tests."""
    require_extras("broker")
    from nextpick.demo.local_broker import run_local_broker
    from nextpick.streams.kafka.startup_marker import mark_broker_starting

    interrupt_on_signals()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        with mark_broker_starting(port):
            kafka = stack.enter_context(run_local_broker(port, data, settings.maven_url))
        print(f"Kafka ready on 127.0.0.1:{port}", flush=True)
        kafka.process.wait()
        kafka.check_alive()

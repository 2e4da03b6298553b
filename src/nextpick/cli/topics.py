"""`nextpick topics`."""

import asyncio

import click

from nextpick.cli.options import KAFKA_SETTINGS, with_settings
from nextpick.config.settings import Settings


@click.command()
@with_settings(*KAFKA_SETTINGS)
def topics(settings: Settings) -> None:
    """Create the missing topics and correct the configs of the existing ones."""
    from nextpick.streams.kafka.topics import ensure_topics

    for name, partition_count in sorted(asyncio.run(ensure_topics(settings, require_config_access=True)).items()):
        click.echo(f"{name}\t{partition_count} partition{'s' * (partition_count > 1)}")

"""`nextpick tail`."""

import asyncio
import sys
from contextlib import suppress

import click

from nextpick.cli.options import interrupt_on_signals, with_settings
from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings


@click.command()
@click.option("--feed", default=DEFAULT_FEED, metavar="NAME", show_default=True, help="The feed to follow.")
@click.option("--from-start", is_flag=True, help="Start at the oldest record instead of the next one.")
@click.option("--max", "max_count", type=click.IntRange(1), metavar="N", help="Stop after this many records.")
@with_settings("brokers", "prefix", "security_protocol")
def tail(settings: Settings, feed: str, from_start: bool, max_count: int | None) -> None:
    """Print recommendations as they arrive, one JSON object per line."""
    from nextpick.streams.kafka.consumers import open_recommendations

    async def print_records(remaining_count: int | None) -> None:
        async with open_recommendations(settings, from_start, feed) as consumer:
            while remaining_count != 0:
                for records in (await consumer.getmany(timeout_ms=1000, max_records=remaining_count)).values():
                    sys.stdout.buffer.writelines(record.value + b"\n" for record in records)
                    remaining_count = remaining_count and remaining_count - len(records)
                sys.stdout.flush()

    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        asyncio.run(print_records(max_count))

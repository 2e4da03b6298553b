"""The entry point of the worker process."""

import asyncio
import resource

import uvloop

from nextpick.config.settings import Settings
from nextpick.streams.faust.faust_import import import_faust
from nextpick.streams.http.addresses import Address
from nextpick.streams.kafka.aiokafka_compat import apply_worker_patches

MIN_OPEN_FILES = 16_384  # each partition's database keeps ten or more open


def run_worker(settings: Settings, http_address: Address | None) -> None:
    """Run a worker until SIGTERM or SIGINT, serving HTTP on `http_address` if it is given."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(MIN_OPEN_FILES, hard_limit)), hard_limit))
    apply_worker_patches()
    import_faust()
    from nextpick.streams.worker.service import Worker  # imports Faust

    # After a failure, asyncio.run would wait for tasks that are waiting for Kafka.
    asyncio.set_event_loop(loop := uvloop.new_event_loop())
    loop.run_until_complete(Worker(settings).run(http_address))

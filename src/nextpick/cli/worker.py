"""`nextpick worker`."""

import os
import signal

import click

from nextpick.cli.options import KAFKA_SETTINGS, require_extras, with_settings
from nextpick.config.settings import Settings

SERVING_SETTINGS = "store", "count", "exclude", "session_timeout", "search", "device", "shadow_percent", "explore"
STATE_SETTINGS = "state_directory", "cached_sessions", "profile_timeout"


@click.command()
@click.option("--http", metavar="HOST:PORT", help="Serve recommendations, the dashboard and metrics at this address.")
@with_settings(*KAFKA_SETTINGS, *SERVING_SETTINGS, *STATE_SETTINGS, "http_token_file", "advertise", "log_format")
def worker(settings: Settings, http: str | None) -> None:
    """Publish recommendations for each event. Start more workers to scale out."""
    host, _, port = (http or "").rpartition(":")
    if http and not (port.isdecimal() and int(port) < 65536):
        raise click.BadParameter(f"expected HOST:PORT, got {http!r}", param_hint="--http")
    require_extras("worker")
    for signal_number in signal.SIGTERM, signal.SIGINT:
        signal.signal(signal_number, lambda *_: os._exit(0))  # until the worker runs, there is nothing to drain
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # a worker uses one core; this must precede the import of NumPy
    from nextpick.streams.worker.main import run_worker

    run_worker(settings, (host.strip("[]") or "127.0.0.1", int(port)) if http else None)

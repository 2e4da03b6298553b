"""A marker file that tells other commands that `nextpick broker` is starting, which includes its first download."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_STARTUP_SECONDS = 600  # also bounds the effect of a marker that a killed process left behind


@contextmanager
def mark_broker_starting(port: int) -> Iterator[None]:
    # The marker only extends a timeout, so a read-only temporary directory must not stop the broker.
    with suppress(OSError):
        _get_marker_path(port).touch()
    try:
        yield
    finally:
        with suppress(OSError):
            _get_marker_path(port).unlink()


def is_broker_starting(host: str, port: int) -> bool:
    try:
        marker_age_seconds = time.time() - _get_marker_path(port).stat().st_mtime
    except OSError:
        return False
    return host in ("127.0.0.1", "localhost") and marker_age_seconds < MAX_STARTUP_SECONDS


def _get_marker_path(port: int) -> Path:
    return Path(tempfile.gettempdir()) / f"nextpick-broker-{port}.starting"

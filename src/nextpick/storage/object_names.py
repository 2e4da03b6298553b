"""Unique, timestamped names for releases and history parts."""

import secrets
from datetime import UTC, datetime

TIME_FORMAT = "%Y%m%d-%H%M%S"
MAX_WRITE_SECONDS = 86400


def generate_name() -> str:
    """Return a unique name that starts with the current time, so names sort chronologically."""
    return f"{datetime.now(UTC):{TIME_FORMAT}}-{secrets.token_hex(3)}"


def get_age_seconds(name: str) -> float:
    """Return the time since `generate_name` returned `name`, or 0 for a name in another format."""
    try:
        creation_time = datetime.strptime(name.rpartition("-")[0], TIME_FORMAT).replace(tzinfo=UTC)
    except ValueError:
        return 0
    return (datetime.now(UTC) - creation_time).total_seconds()


def is_abandoned(name: str) -> bool:
    """Return whether `name`, which no log references, is too old to belong to a write in progress."""
    return get_age_seconds(name) > MAX_WRITE_SECONDS

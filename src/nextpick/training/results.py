"""The result of one feed's training round. The types are tagged, so that a child process can return them as JSON."""

import logging

import msgspec

from nextpick.errors import NextpickError
from nextpick.releases.rollouts import ReleaseStatus
from nextpick.training.job import InsufficientDataError

log = logging.getLogger(__name__)


class Released(msgspec.Struct, frozen=True, tag=True):
    """A new release is live, in canary or stored."""

    feed_name: str
    release_id: str
    status: ReleaseStatus


class Rejected(msgspec.Struct, frozen=True, tag=True):
    """The candidate failed a check, or its canary was rolled back."""

    feed_name: str
    release_id: str
    status: ReleaseStatus


class Skipped(msgspec.Struct, frozen=True, tag=True):
    feed_name: str
    reason: str
    has_insufficient_data: bool = False  # whether every model of the feed requires data that is missing


class Failed(msgspec.Struct, frozen=True, tag=True):
    feed_name: str
    reason: str


RoundResult = Released | Rejected | Skipped | Failed


def convert_status(feed_name: str, release_id: str, status: ReleaseStatus) -> Released | Rejected:
    return (Rejected if status.state in ("rejected", "rolled_back") else Released)(feed_name, release_id, status)


def convert_error(feed_name: str, error: Exception) -> Skipped | Failed:
    """Return the result of a round that raised `error`, and log the traceback if the error is unexpected."""
    if isinstance(error, InsufficientDataError):
        return Skipped(feed_name, str(error), has_insufficient_data=True)
    if not isinstance(error, NextpickError):
        log.error("Unexpected error", exc_info=error)
    return Failed(feed_name, str(error) or repr(error))

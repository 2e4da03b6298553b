"""Logging to standard error, as text or as one JSON object per line."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec

RATE_LIMIT_SECONDS = 30
_SUPPRESSED_MESSAGES = (
    "CoordinatorNotAvailable",  # a new cluster's normal response to its first group request
    "NotLeaderForPartitionError: TopicPartition(",  # a new topic's response to an offset request, which is retried
    'Unable connect to "',  # nextpick reports this itself
)
# Faust's services log under the name of the module that subclasses them.
_FAUST_MODULES = "app", "consumer", "faust_compat", "table_store"
_VERBOSE_LOGGERS = "aiokafka", "faust", "mode", *(f"nextpick.streams.faust.{name}" for name in _FAUST_MODULES)

_handler = logging.StreamHandler()


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        if record.exc_info:
            message += "\n" + self.formatException(record.exc_info)
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname,
            "logger": record.name,
            "message": message.encode(errors="backslashreplace").decode(),
        }
        return msgspec.json.encode(entry).decode()


class _AiokafkaRateLimitFilter(logging.Filter):
    """Rate-limits each call site, because aiokafka logs many times per second while a broker is unavailable."""

    def __init__(self) -> None:
        super().__init__()
        self._last_log_times: dict[tuple[str, int], float] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if not record.name.startswith("aiokafka"):
            return True
        call_site = record.pathname, record.lineno
        if record.created < self._last_log_times.get(call_site, 0) + RATE_LIMIT_SECONDS:
            return False
        if any(fragment in record.getMessage() for fragment in _SUPPRESSED_MESSAGES):
            return False
        self._last_log_times[call_site] = record.created
        return True


def configure_logging() -> None:
    _handler.addFilter(_AiokafkaRateLimitFilter())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S", handlers=[_handler])
    logging.getLogger("nextpick").setLevel(logging.INFO)
    for name in _VERBOSE_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)


@contextmanager
def log_to_current_stderr() -> Iterator[None]:
    """Follow a redirection of `sys.stderr`, through which a progress bar keeps log lines above itself."""
    original_stream = _handler.stream
    _handler.setStream(sys.stderr)
    try:
        yield
    finally:
        _handler.setStream(original_stream)


def set_log_format(log_format: str) -> None:
    if log_format == "json":
        _handler.setFormatter(JsonFormatter())
        logging.captureWarnings(True)


def report_failure(message: str) -> None:
    """Print a command's fatal error: as plain text, or as a log entry if the log format is JSON."""
    if isinstance(_handler.formatter, JsonFormatter):
        logging.getLogger("nextpick").error("%s", message)
    else:
        print(message, file=sys.stderr)

"""A write-ahead spool: records that Kafka has not acknowledged, in temporary files that outlive a killed process.

A file is locked while its writer lives. It is not synchronised to disk, so it does not survive a failure of the host.
"""

import fcntl
import logging
import os
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, Self

log = logging.getLogger(__name__)

SPOOL_SUFFIX = ".spool"
MAX_SPOOL_BYTES = 256 << 20  # for one topic
MAX_ORPHAN_AGE_SECONDS = 7 * 86400  # Kafka's default retention, since the records have user ids


class SpoolFile:
    """Holds one record on each line. Every method may raise `OSError`."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self._path, self._file = path, file

    @classmethod
    def create(cls, topic_label: str) -> Self:
        """Create and lock an empty file, which only this user can read, for the topic that `topic_label` identifies."""
        descriptor, path = tempfile.mkstemp(SPOOL_SUFFIX, f"{topic_label}.")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        return cls(Path(path), os.fdopen(descriptor, "wb", buffering=0))

    @classmethod
    def try_lock(cls, path: Path) -> Self | None:
        """Open `path` for reading. Return None if it is deleted or locked."""
        with suppress(FileNotFoundError, BlockingIOError), ExitStack() as cleanup:
            file = cleanup.enter_context(path.open("rb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            cleanup.pop_all()
            return cls(path, file)
        return None

    def append_record(self, value: bytes) -> None:
        self._file.write(value + b"\n")

    def read_records(self) -> list[bytes]:
        """Return the records, without a last one that was only partly written."""
        return self._file.read().split(b"\n")[:-1]

    def delete(self) -> None:
        self._path.unlink(missing_ok=True)

    def close(self) -> None:
        """Release the lock, so that another process can recover the records."""
        self._file.close()


def list_unlocked_files(topic_label: str) -> list[Path]:
    paths = []
    for path, status in _list_files(f"{topic_label}."):
        # A new file is empty until its writer has locked it.
        if status.st_size and (spool_file := SpoolFile.try_lock(path)):
            spool_file.close()
            paths.append(path)
    return paths


def prune_spool(topic_name: str, topic_label: str) -> None:
    """Delete the oldest files of `topic_label` beyond MAX_SPOOL_BYTES, and the old files that cannot be sent.

    Those are empty, or belong to a topic `topic_name` with another label, such as one that has since been recreated.
    """
    total_bytes = dropped_bytes = 0
    for path, status in reversed(_list_files(f"{topic_name}@")):
        if status.st_size and path.name.startswith(f"{topic_label}."):
            total_bytes += status.st_size
            if total_bytes > MAX_SPOOL_BYTES:
                path.unlink(missing_ok=True)
                dropped_bytes += status.st_size
        elif time.time() - status.st_mtime > MAX_ORPHAN_AGE_SECONDS:
            path.unlink(missing_ok=True)
    if dropped_bytes:
        log.error(
            "Dropped the oldest %d bytes of records for %s, since the spool exceeds %d bytes",
            dropped_bytes,
            topic_name,
            MAX_SPOOL_BYTES,
        )


def _list_files(name_prefix: str) -> list[tuple[Path, os.stat_result]]:
    """Return the spool files that this user owns, oldest first."""
    files = []
    for path in Path(tempfile.gettempdir()).glob(f"{name_prefix}*{SPOOL_SUFFIX}"):
        with suppress(FileNotFoundError):
            if (status := path.lstat()).st_uid == os.getuid():
                files.append((path, status))
    return sorted(files, key=lambda file: file[1].st_mtime)

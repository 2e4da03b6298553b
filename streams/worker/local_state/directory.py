"""The directory of one changelog topic's databases, which the workers of a host share.

A database is named PARTITION-COPY, and is used only under the lock on PARTITION-COPY.lock. A partition that moves
between two workers of the host therefore keeps its files. A further copy is created only if a stalled worker, or one
of another cluster, holds the first.
"""

import asyncio
import fcntl
import logging
import shutil
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from nextpick.streams.kafka.topic_metadata import format_topic_label
from nextpick.streams.worker.local_state.database import PartitionDatabase

log = logging.getLogger(__name__)

LOCAL_FORMAT = 1  # files of any other format are rebuilt
LOCK_POLL_SECONDS = 0.02
MIN_FREE_BYTES = 64 << 20
PROBE_BYTES = 1 << 20


class StateDirectory:
    def __init__(self, root: Path, topic: str, topic_id_hash: int) -> None:
        self.path = root / topic
        self._label = f"{LOCAL_FORMAT}:{format_topic_label(topic, topic_id_hash)}"
        self._unused_since: dict[Path, float] = {}  # monotonic

    async def wait_for_release(self, partitions: Iterable[int], timeout_seconds: float) -> None:
        """Give the previous owners of `partitions`, if they are on this host, time to close their databases."""
        with suppress(OSError):  # a timeout, or an error that `open_database` reports
            async with asyncio.timeout(timeout_seconds):
                for partition in partitions:
                    while not (lock_file := _try_lock(self.path / f"{partition}-0")):
                        await asyncio.sleep(LOCK_POLL_SECONDS)
                    lock_file.close()

    def open_database(self, partition: int) -> PartitionDatabase:
        """Lock and open a database for `partition`. Raise OSError if the directory is not writable."""
        self._create_directory()
        copy_numbers = count()
        while not (lock_file := _try_lock(path := self.path / f"{partition}-{next(copy_numbers)}")):
            pass
        with ExitStack() as cleanup:
            cleanup.enter_context(lock_file)
            database = PartitionDatabase(path, f"{self._label}:{partition}", lock_file)
            cleanup.pop_all()
        return database

    def has_free_space(self) -> bool:
        """Return whether the disk has MIN_FREE_BYTES, and permissions and quotas allow a write."""
        try:
            self._create_directory()
            with tempfile.TemporaryFile(dir=self.path) as file:
                file.write(bytes(PROBE_BYTES))
            return shutil.disk_usage(self.path).free >= MIN_FREE_BYTES
        except OSError:
            return False

    def delete_unused_databases(self, min_unused_seconds: float) -> None:
        """Delete each database that every call in the last `min_unused_seconds` has found unlocked."""
        now, previous, self._unused_since = time.monotonic(), self._unused_since, {}
        for path in filter(Path.is_dir, self.path.glob("[0-9]*-[0-9]*")):
            try:
                if lock_file := _try_lock(path):
                    with lock_file:
                        self._unused_since[path] = previous.get(path, now)
                        if now - self._unused_since[path] >= min_unused_seconds:
                            shutil.rmtree(path)
            except FileNotFoundError:
                continue  # another worker has deleted it
            except OSError as error:
                if path not in previous:
                    log.error("Cannot delete %s, which is unused and holds personal data: %s", path, error)
                self._unused_since[path] = now

    def _create_directory(self) -> None:
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        self.path.mkdir(0o700, exist_ok=True)
        self.path.chmod(0o700)  # Kubernetes makes the contents of a volume readable by the pod's group


def _try_lock(database_path: Path) -> BinaryIO | None:
    """Return the open lock file of `database_path`, or None if it is locked. Closing the file releases the lock."""
    with suppress(BlockingIOError), ExitStack() as cleanup:
        lock_file = cleanup.enter_context(database_path.with_name(f"{database_path.name}.lock").open("ab"))
        fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        cleanup.pop_all()
        return lock_file
    return None

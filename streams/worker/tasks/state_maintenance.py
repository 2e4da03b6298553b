"""The background work on sessions and profiles: scans for erased and idle ones, and the durability of local files."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from nextpick.storage.erasures import ErasureLog
from nextpick.streams.worker.local_state.database import InvalidStateError
from nextpick.streams.worker.local_state.disk_state import DiskPartitionState
from nextpick.streams.worker.session_table import SessionTable
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.2
FLUSH_INTERVAL_SECONDS = 30  # bounds the part of the changelog that a killed worker reads again
SCAN_PAUSE_SECONDS = 0.002
SCAN_TIME_RATIO = 0.25  # after each pause, which a backlog prolongs, a scan runs for this fraction of its length
# The files of a partition that has moved to another host are kept this long, in case it returns.
UNUSED_DATABASE_SECONDS = 60
PRUNE_INTERVAL_SECONDS = 1
MIN_REOPEN_DELAY_SECONDS, MAX_REOPEN_DELAY_SECONDS = 2, 3600


class StateMaintenance:
    def __init__(
        self,
        session_table: SessionTable,
        erasures: ErasureLog,
        is_ready: Callable[[], bool],
        rejoin_group: Callable[[], None],
    ) -> None:
        self._table, self._erasures = session_table, erasures
        self._is_ready, self._rejoin_group = is_ready, rejoin_group
        self._flush_times: dict[DiskPartitionState, float] = {}  # monotonic

    def create_coroutines(self) -> list[Coroutine[Any, Any, None]]:
        return [
            self._scan_periodically(),
            self._flush_periodically(),
            self._prune_periodically(),
            self._reopen_after_write_failures(),
        ]

    async def run_scans(self) -> None:
        """Delete the erased and the idle sessions and profiles, in slices between which events are served."""
        slice_end_time = 0.0
        with suppress(InvalidStateError):  # `_scan_periodically` finds the invalid database
            for _ in self._table.scan_for_deletions():
                if (pause_time := time.monotonic()) > slice_end_time:
                    await asyncio.sleep(SCAN_PAUSE_SECONDS)
                    slice_end_time = (now := time.monotonic()) + SCAN_TIME_RATIO * (now - pause_time)

    async def flush_databases(self) -> None:
        """Flush each database that is due, and compact those that may still have bytes of erased users."""
        self._flush_times = {
            state: self._flush_times.get(state, time.monotonic()) for state in self._table.list_disk_states()
        }
        for state, flush_time in self._flush_times.items():
            erasure_count = state.get_purgeable_erasure_count()
            if erasure_count and state.database.is_failing:
                state.database.delete_files()  # they cannot be rewritten
                state.mark_purged(erasure_count)
            elif erasure_count and state.save_changes():
                if await run_in_thread(partial(state.database.flush_writes, should_compact=True)):
                    state.mark_purged(erasure_count)
                    self._flush_times[state] = -FLUSH_INTERVAL_SECONDS  # the next flush replaces the manifest
            elif time.monotonic() - flush_time >= FLUSH_INTERVAL_SECONDS and state.save_changes():
                self._flush_times[state] = time.monotonic()
                if state.has_unflushed_writes:
                    state.has_unflushed_writes = False
                    await run_in_thread(state.database.flush_writes)

    async def _scan_periodically(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if all(state.database.is_valid for state in self._table.list_disk_states()):
                await self.run_scans()
            elif self._table.is_valid:
                self._table.invalidate()
                self._rejoin_group()

    async def _flush_periodically(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            await self.flush_databases()

    async def _prune_periodically(self) -> None:
        """No worker applies erasures to an unused database, so a new erasure deletes it at once."""
        erasure_count = self._erasures.count
        while directory := self._table.state_directory:
            await asyncio.sleep(PRUNE_INTERVAL_SECONDS)
            if self._is_ready():
                previous_count, erasure_count = erasure_count, self._erasures.count
                min_unused_seconds = UNUSED_DATABASE_SECONDS if erasure_count == previous_count else 0
                await run_in_thread(partial(directory.delete_unused_databases, min_unused_seconds))

    async def _reopen_after_write_failures(self) -> None:
        """Recover from the files once the disk has space. The delay doubles, since each attempt costs a rebalance."""
        delay_seconds = MIN_REOPEN_DELAY_SECONDS
        while directory := self._table.state_directory:
            await asyncio.sleep(MIN_REOPEN_DELAY_SECONDS)
            is_failing = bool(self._table.find_failing_partitions())
            if is_failing and await run_in_thread(directory.has_free_space) and self._is_ready():
                log.info("%s is writable again; reopening its databases", directory.path)
                self._table.partitions_to_reopen |= self._table.find_failing_partitions()
                self._rejoin_group()
                await asyncio.sleep(delay_seconds := min(2 * delay_seconds, MAX_REOPEN_DELAY_SECONDS))

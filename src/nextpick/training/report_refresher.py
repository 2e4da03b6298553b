"""Keeps the report in the store current for the dashboard.

A child process builds it at low priority, so that its memory is returned and its failure cannot end the trainer.
"""

import asyncio
import logging
import pickle
import sys
import time
from asyncio.subprocess import PIPE

from nextpick.config.settings import Settings
from nextpick.reporting.builder import build_report
from nextpick.reporting.report import save_report
from nextpick.storage.impressions import ImpressionHistory
from nextpick.storage.object_store import ObjectStore, StoreError
from nextpick.streams.ingest.metadata_topics import read_group_ids
from nextpick.training.background_processes import run_background_module
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

PAUSE_FACTOR = 10  # The pause after a report is this many times its duration, so reports take under 10% of the time.
MAX_PAUSE_SECONDS = 3600


class ReportRefresher:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._store = settings, ObjectStore(settings.store)
        self._is_requested = asyncio.Event()

    def request_refresh(self) -> None:
        self._is_requested.set()

    async def run(self) -> None:
        """Save a report after each request. The requests made during a report or its pause count as one."""
        while await self._is_requested.wait():
            self._is_requested.clear()
            start_time = time.monotonic()
            try:
                if await run_in_thread(self._is_report_needed):
                    await self._run_child_process()
            except (StoreError, OSError) as error:
                log.error("The report could not be saved: %s", error)
            await asyncio.sleep(min(PAUSE_FACTOR * (time.monotonic() - start_time), MAX_PAUSE_SECONDS))

    def _is_report_needed(self) -> bool:
        """A deployment that has never logged an impression starts no process."""
        return bool(self._store.list_directory(ImpressionHistory.log_directory))

    async def _run_child_process(self) -> None:
        async with run_background_module(__name__, stdin=PIPE, stderr=PIPE) as child:
            _, error_output = await child.communicate(pickle.dumps(self._settings))
        if child.returncode:
            log.error("The report's process exited with code %d: %s", child.returncode, error_output.decode()[-3000:])


def _save_current_report() -> None:
    settings = pickle.load(sys.stdin.buffer)  # Only the parent process writes this.
    store, group_ids = ObjectStore(settings.store), asyncio.run(read_group_ids(settings))
    save_report(store, build_report(store, settings, group_ids=group_ids))


if __name__ == "__main__":
    _save_current_report()

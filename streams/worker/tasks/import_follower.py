"""Loads the purchases and negative events that `nextpick import` has added to the history.

Nothing is copied to Kafka, so `history remove` and `forget` have no second copy to delete. A child process reads the
Parquet files, which keeps the dataframe library and its memory out of the worker.
"""

import asyncio
import logging
import pickle
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

import msgspec

from nextpick.config.settings import Settings
from nextpick.sessions.withheld_items import WithheldItems, WithholdingEntry
from nextpick.storage.history_log import HistoryLog, ImportRecord
from nextpick.storage.object_store import ObjectStore, StoreError
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

POLL_SECONDS, RETRY_SECONDS = 0.5, 60
READ_TIMEOUT_SECONDS = 300
READER_COMMAND = sys.executable, "-m", "nextpick.storage.imported_withholdings"

_decode_entries = msgspec.msgpack.Decoder(list[tuple[WithholdingEntry, float]]).decode


class ImportFollower:
    def __init__(
        self,
        settings: Settings,
        store: ObjectStore,
        withheld_items: WithheldItems,
        get_negative_threshold: Callable[[], float | None],
    ) -> None:
        self._settings, self._history_log = settings, HistoryLog(store)
        self._withheld_items, self._get_negative_threshold = withheld_items, get_negative_threshold
        self._loaded_inputs: tuple[list[ImportRecord], float | None] = [], None
        self.caught_up = asyncio.Event()  # also set after a failure, which must not keep the worker from serving

    async def run(self, get_store_change_count: Callable[[], int]) -> None:
        """Check the imports after each change to the store or to the rating threshold, until cancelled."""
        checked_version = None
        while True:
            delay = POLL_SECONDS
            if (version := (get_store_change_count(), self._get_negative_threshold())) != checked_version:
                try:
                    await self.refresh_entries()
                    checked_version = version
                except StoreError as error:
                    log.error("Cannot read the imported purchases and negative events: %s", error)
                    delay = RETRY_SECONDS
            self.caught_up.set()
            await asyncio.sleep(delay)

    async def refresh_entries(self) -> None:
        await run_in_thread(self._history_log.refresh)
        start_time, state = time.time() - max(self._withheld_items.durations.values()), self._history_log.state
        parts = [part for part in state.parts.values() if part.end_time > start_time]
        imports = [each for each in state.imports.values() if any(p.spans_entry(each.entry_number) for p in parts)]
        negative_below = self._get_negative_threshold() if imports else None
        if (imports, negative_below) != self._loaded_inputs:
            entries = await run_in_thread(partial(self._read_entries, negative_below)) if imports else []
            self._withheld_items.replace_imported_entries(entries)
            self._loaded_inputs = imports, negative_below
            log.info("Loaded %d purchases and negative events from %d imports", len(entries), len(imports))

    def _read_entries(self, negative_below: float | None) -> list[tuple[WithholdingEntry, float]]:
        settings = self._settings
        event_types = settings.create_event_types(negative_below)
        arguments = settings.store, event_types, self._withheld_items.durations, float(settings.session_timeout)
        try:
            result = subprocess.run(
                READER_COMMAND, input=pickle.dumps(arguments), capture_output=True, timeout=READ_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise StoreError(f"The reader failed: {error}") from None
        if result.returncode:
            output = result.stderr.decode(errors="replace")[-500:]
            raise StoreError(f"The reader exited with code {result.returncode}: {output}")
        return _decode_entries(result.stdout)

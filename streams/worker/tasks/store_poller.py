"""Schedules reads of the store's logs so that the idle request rate does not depend on the number of feeds."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from itertools import cycle
from typing import Any

from nextpick.storage.object_store import ObjectStore, StoreError
from nextpick.utils.threads import run_in_thread

log = logging.getLogger(__name__)

STORE_POLL_SECONDS = 0.5
PERIODIC_CHECK_SECONDS = 5

# Reads one log and applies it. Returns False if it must be called again although the log has not changed.
type RefreshCallback = Callable[[], Awaitable[bool]]


class StorePoller:
    """Polls the store's change token, and runs every refresh callback when the token changes.

    A log can change without the token: its writer may crash in between, or an operator may restore only that log. So
    every `PERIODIC_CHECK_SECONDS` the erasure log and one feed's log, in rotation, are read regardless of the token.
    Each callback has its own task, so loading a release delays neither erasures nor other feeds.
    """

    def __init__(
        self,
        store: ObjectStore,
        refresh_erasures: RefreshCallback,
        feed_callbacks: Sequence[RefreshCallback],
        on_failure: Callable[[], None],
    ) -> None:
        self._store, self._on_failure = store, on_failure
        self._refresh_erasures = refresh_erasures
        self._feed_rotation = cycle(feed_callbacks)
        self._refresh_requests = {callback: asyncio.Event() for callback in (refresh_erasures, *feed_callbacks)}
        self._failing_callbacks: set[RefreshCallback] = set()
        self._change_token: bytes | None = b""  # No stored token is empty, so the first poll refreshes every log.
        self.change_count = 0  # of the polls that found a change. For a local store, that is every poll.

    @property
    def has_failures(self) -> bool:
        return bool(self._failing_callbacks)

    def create_coroutines(self) -> list[Coroutine[Any, Any, None]]:
        return [self._poll_store(), *map(self._serve_refresh_requests, self._refresh_requests)]

    async def _poll_store(self) -> None:
        last_check_time = time.monotonic()
        while True:
            await asyncio.sleep(STORE_POLL_SECONDS)
            await self._run_callback(self._check_change_token)
            if time.monotonic() - last_check_time >= PERIODIC_CHECK_SECONDS:
                last_check_time = time.monotonic()
                for callback in self._refresh_erasures, next(self._feed_rotation):
                    self._refresh_requests[callback].set()

    async def _check_change_token(self) -> bool:
        if not self._store.is_local:
            change_token = await run_in_thread(self._store.read_change_token)
            if change_token == self._change_token:
                return True
            self._change_token = change_token
        self.change_count += 1
        for refresh_request in self._refresh_requests.values():
            refresh_request.set()
        return True

    async def _serve_refresh_requests(self, callback: RefreshCallback) -> None:
        refresh_request = self._refresh_requests[callback]
        while True:
            await refresh_request.wait()
            refresh_request.clear()  # Clear before the read, so that a change during the read causes another one.
            while not await self._run_callback(callback):
                await asyncio.sleep(STORE_POLL_SECONDS)

    async def _run_callback(self, callback: RefreshCallback) -> bool:
        """Return the result of `callback`, or record its `StoreError` and return False."""
        try:
            is_complete = await callback()
        except StoreError as error:
            if not self._failing_callbacks:
                log.error("Cannot read the store, so the current releases keep serving: %s", error)
            self._failing_callbacks.add(callback)
            self._on_failure()
            return False
        self._failing_callbacks.discard(callback)
        return is_complete

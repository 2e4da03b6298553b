"""An endpoint that reads a slow source on demand, once for all open pages."""

import asyncio
import time
from collections.abc import Awaitable, Callable

from aiohttp import web

from nextpick.streams.http.responses import build_json_response

TIME_TO_LIVE_SECONDS = 2
WAIT_TIMEOUT_SECONDS = 3


class CachedEndpoint:
    """Runs one read at a time, so a source that hangs blocks one task, and each request for a bounded time."""

    def __init__(self, read_value: Callable[[], Awaitable[object]]) -> None:
        self._read_value = read_value
        self._value: object = None
        self._error: str | None = None
        self._read_task: asyncio.Task[None] | None = None
        self._expiry_time = 0.0

    async def handle_get(self, request: web.Request) -> web.Response:
        """Respond with the last `value` that was read, and the `error` of any read since."""
        if not self._read_task and time.monotonic() >= self._expiry_time:
            self._read_task = asyncio.create_task(self._refresh_value())
        if self._read_task:
            await asyncio.wait([self._read_task], timeout=WAIT_TIMEOUT_SECONDS)
        error = "The read is still in progress." if self._read_task else self._error
        return build_json_response({"value": self._value, "error": error})

    def cancel_read(self) -> None:
        if self._read_task:
            self._read_task.cancel()

    async def _refresh_value(self) -> None:
        try:
            self._value, self._error = await self._read_value(), None
        except Exception as error:  # The page shows any error, and continues to poll.
            self._error = str(error) or type(error).__name__
        self._read_task, self._expiry_time = None, time.monotonic() + TIME_TO_LIVE_SECONDS

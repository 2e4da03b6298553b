import asyncio
import json
from unittest.mock import AsyncMock

from nextpick.streams.http.dashboard import cached_endpoint


async def test_hanging_source_is_read_once_and_blocks_no_request(monkeypatch):
    monkeypatch.setattr(cached_endpoint, "WAIT_TIMEOUT_SECONDS", 0)
    read_value = AsyncMock(side_effect=asyncio.Event().wait)
    endpoint = cached_endpoint.CachedEndpoint(read_value)
    errors = [json.loads((await endpoint.handle_get(None)).body)["error"] for _ in range(3)]
    endpoint.cancel_read()
    assert all(errors) and read_value.await_count == 1

from unittest.mock import AsyncMock

import pytest

from nextpick.errors import NextpickError
from nextpick.streams.worker import watchdog


async def test_error_names_the_stalled_indicator(monkeypatch):
    monkeypatch.setattr(watchdog.asyncio, "sleep", AsyncMock())
    instance = watchdog.Watchdog(None, "events", {})

    def get_progress():
        instance._poll_count += 1
        return {"This advances.": object(), "This is stalled.": 7}

    with pytest.raises(NextpickError, match="This is stalled"):
        await instance.detect_stalls(get_progress)

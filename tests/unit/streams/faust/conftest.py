from unittest.mock import AsyncMock, Mock

import pytest

from nextpick.config.settings import Settings
from nextpick.storage.erasures import ErasureLog
from nextpick.streams.faust.app import create_app
from nextpick.streams.faust.consumer import ConsumerCallbacks
from nextpick.streams.worker.session_table import SessionTable


@pytest.fixture
async def app():
    """The worker's Faust app, not started, with mock callbacks."""
    settings = Settings()
    callbacks = ConsumerCallbacks(AsyncMock(), Mock(), AsyncMock(return_value={}), Mock())
    session_table = SessionTable(settings, 1, ErasureLog(), [])
    app = create_app(settings, callbacks, Mock(), session_table, Mock(), "http://127.0.0.1:1", Mock())
    app.finalize()
    return app

"""One Faust event carries a whole Kafka fetch, because Faust's overhead for each event exceeds the cost of serving."""

import asyncio
from dataclasses import dataclass, field
from typing import Any

import faust

from nextpick.streams.worker.batch_sizer import RecordBatch

FETCH_HANDLING_TIMEOUT_SECONDS = 180


@dataclass
class Fetch:
    """The value of a Faust event. Its handler must call `mark_done`."""

    records: RecordBatch
    _done: asyncio.Future[None] = field(default_factory=asyncio.Future)

    @property
    def is_done(self) -> bool:
        """True before the handler has finished if a rebalance has begun. The records will then be fetched again."""
        return self._done.done()

    def mark_done(self) -> None:
        if not self._done.done():
            self._done.set_result(None)

    async def wait_until_done(self) -> None:
        """Raise TimeoutError if the fetch never reaches its handler, so that the worker exits and does not skip it."""
        try:
            async with asyncio.timeout(FETCH_HANDLING_TIMEOUT_SECONDS):
                await self._done
        except TimeoutError:
            raise TimeoutError(f"A fetch was not handled in {FETCH_HANDLING_TIMEOUT_SECONDS} s") from None


class PassThroughSchema(faust.Schema):
    def loads_key(self, app: Any, message: Any, **options: Any) -> None:
        return None

    def loads_value(self, app: Any, message: Any, **options: Any) -> Fetch:
        return message.value

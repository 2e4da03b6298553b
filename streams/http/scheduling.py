"""Bounds the time that HTTP requests take from each event loop turn, and rejects the requests that do not fit."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nextpick.streams.http.responses import ApiError

TURN_BUDGET_SECONDS = 0.01
QUEUE_TIMEOUT_SECONDS = 3
MAX_BATCH_GROWTH = 4  # the factor from one batch of a group to the next
MAX_INLINE_BYTES = 1024  # a larger query or body is parsed through a queue
MAX_PENDING_PARSES = 256


class _PendingJob[Job, Result](NamedTuple):
    job: Job
    future: asyncio.Future[Result]
    deadline: float


@dataclass
class _Group[Job, Result]:
    batch_size: int
    pending: deque[_PendingJob[Job, Result]] = field(default_factory=deque)


class BatchQueue[Key: Hashable, Job, Result]:
    """Passes jobs that share a key to `process_batch` together, starting in the loop turn after their submission.

    Once a turn has used `budget_seconds`, the remaining jobs wait for the next, so that I/O is polled in between.
    With a `max_duty_cycle` below 1, a backlog pauses between turns so that it takes only that fraction of the time.
    Each class of request has its own queue, so an overload of an expensive class rejects requests of that class only.
    """

    def __init__(
        self,
        description: str,
        process_batch: Callable[[Key, list[Job]], Sequence[Result]],
        max_pending_count: int,
        budget_seconds: float = TURN_BUDGET_SECONDS,
        max_duty_cycle: float = 1,
    ) -> None:
        self._pause_ratio = 1 / max_duty_cycle - 1
        self._description, self._process_batch = description, process_batch
        self._max_pending_count, self._budget_seconds = max_pending_count, budget_seconds
        self._groups: dict[Key, _Group[Job, Result]] = {}  # in round-robin order
        self._pending_count = 0

    def submit_job(self, key: Key, job: Job, initial_batch_size: int = 1) -> asyncio.Future[Result]:
        """Queue `job`. A full queue raises a 429 `ApiError`, and so does the future after QUEUE_TIMEOUT_SECONDS.

        The first batch of `key` has up to `initial_batch_size` jobs. The duration of each batch sizes the next.
        """
        if self._pending_count >= self._max_pending_count:
            raise ApiError(f"The worker has {self._pending_count} {self._description} queued. Retry later.", 429)
        loop = asyncio.get_running_loop()
        if not self._groups:
            loop.call_soon(self._run_turn)
        if key not in self._groups:
            self._groups[key] = _Group(initial_batch_size)
        future: asyncio.Future[Result] = loop.create_future()
        self._groups[key].pending.append(_PendingJob(job, future, time.perf_counter() + QUEUE_TIMEOUT_SECONDS))
        self._pending_count += 1
        return future

    def _run_turn(self) -> None:
        turn_start_time = time.perf_counter()
        while self._groups and time.perf_counter() - turn_start_time < self._budget_seconds:
            group = self._groups.pop(key := next(iter(self._groups)))
            if batch := self._take_batch(group):
                start_time = time.perf_counter()
                self._run_batch(key, batch)
                growth = min(MAX_BATCH_GROWTH, self._budget_seconds / (time.perf_counter() - start_time + 1e-9))
                group.batch_size = max(1, int(len(batch) * growth))
            if group.pending:
                self._groups[key] = group
        if self._groups:
            loop = asyncio.get_running_loop()
            if pause_seconds := (time.perf_counter() - turn_start_time) * self._pause_ratio:
                loop.call_later(pause_seconds, self._run_turn)
            else:
                loop.call_soon(self._run_turn)

    def _take_batch(self, group: _Group[Job, Result]) -> list[_PendingJob[Job, Result]]:
        """Remove the next batch from `group`, and reject the expired jobs that precede it."""
        batch: list[_PendingJob[Job, Result]] = []
        now = time.perf_counter()
        while group.pending and len(batch) < group.batch_size:
            pending = group.pending.popleft()
            self._pending_count -= 1
            if pending.future.cancelled():
                continue
            if now < pending.deadline:
                batch.append(pending)
            else:
                pending.future.set_exception(_build_timeout_error(self._description))
        return batch

    def _run_batch(self, key: Key, batch: list[_PendingJob[Job, Result]]) -> None:
        try:
            results = self._process_batch(key, [pending.job for pending in batch])
        except Exception as error:  # It fails the requests of this batch, and the worker continues.
            for pending in batch:
                pending.future.set_exception(error)
        else:
            for pending, result in zip(batch, results, strict=True):
                pending.future.set_result(result)


class ParseQueue:
    """Parses small inputs immediately, and large ones within a time budget for each loop turn."""

    def __init__(self) -> None:
        self._queue = BatchQueue[object, Callable[[], Any], Any](
            "large requests", lambda _, parsers: [parse() for parse in parsers], MAX_PENDING_PARSES
        )

    async def run_parser[Result](self, parse: Callable[[], Result], byte_count: int) -> Result:
        # A unique key keeps the job out of any batch, so an invalid input fails only its own request.
        return parse() if byte_count <= MAX_INLINE_BYTES else await self._queue.submit_job(object(), parse)


@asynccontextmanager
async def limit_concurrency(semaphore: asyncio.Semaphore, description: str) -> AsyncIterator[None]:
    """Hold `semaphore` for the block, or raise a 429 `ApiError` if it is not free within QUEUE_TIMEOUT_SECONDS."""
    try:
        await asyncio.wait_for(semaphore.acquire(), QUEUE_TIMEOUT_SECONDS)
    except TimeoutError:
        raise _build_timeout_error(description) from None
    try:
        yield
    finally:
        semaphore.release()


def _build_timeout_error(description: str) -> ApiError:
    return ApiError(
        f"The request was queued behind other {description} for {QUEUE_TIMEOUT_SECONDS} s. Retry later.", 429
    )

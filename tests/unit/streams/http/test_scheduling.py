"""The queues that bound HTTP work in each loop turn, on a simulated clock."""

import asyncio
from types import SimpleNamespace

import pytest

from nextpick.streams.http import scheduling
from nextpick.streams.http.responses import ApiError
from nextpick.streams.http.scheduling import BatchQueue, ParseQueue, limit_concurrency


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr(scheduling, "time", clock)
    return clock


def create_queue(clock, job_seconds, max_pending_count=1000):
    """Return a queue that echoes its jobs, and the list in which it records its batch sizes."""
    batch_sizes = []

    def process_batch(key, jobs):
        clock.seconds += job_seconds * len(jobs)
        batch_sizes.append(len(jobs))
        return jobs

    return BatchQueue("jobs", process_batch, max_pending_count, budget_seconds=0.01), batch_sizes


async def test_concurrent_cheap_jobs_share_one_batch_in_next_turn(clock):
    queue, batch_sizes = create_queue(clock, job_seconds=1e-5)
    futures = [queue.submit_job("key", index, initial_batch_size=64) for index in range(50)]
    await asyncio.sleep(0)
    assert [future.result() for future in futures] == list(range(50))
    assert batch_sizes == [50]


@pytest.mark.parametrize("key_count", [1, 100])
async def test_expensive_jobs_yield_after_turn_budget(clock, key_count):
    queue, batch_sizes = create_queue(clock, job_seconds=0.006)
    futures = [queue.submit_job(index % key_count, index) for index in range(100)]
    for turn_count in range(1, 4):
        await asyncio.sleep(0)
        assert sum(batch_sizes) == 2 * turn_count
    assert await asyncio.gather(*futures) == list(range(100))


async def test_duty_cycle_leaves_turns_free_between_jobs(clock):
    def process_batch(key, jobs):
        clock.seconds += 1
        return jobs

    queue = BatchQueue("jobs", process_batch, max_pending_count=2, max_duty_cycle=0.01)
    first, second = (queue.submit_job("key", index) for index in range(2))
    for _ in range(20):
        await asyncio.sleep(0)
    assert (first.done(), second.done()) == (True, False)


async def test_jobs_past_queue_timeout_are_rejected(clock):
    queue, _ = create_queue(clock, job_seconds=1)
    results = await asyncio.gather(*(queue.submit_job("key", index) for index in range(5)), return_exceptions=True)
    assert results[:3] == [0, 1, 2]
    assert [error.status for error in results[3:]] == [429, 429]


async def test_full_queue_rejects_until_drained(clock):
    queue, _ = create_queue(clock, job_seconds=0, max_pending_count=2)
    futures = [queue.submit_job("key", index) for index in range(2)]
    with pytest.raises(ApiError, match="2 jobs queued"):
        queue.submit_job("key", 2)
    await asyncio.gather(*futures)
    assert await queue.submit_job("key", 3) == 3


async def test_cancelled_job_is_skipped(clock):
    queue, batch_sizes = create_queue(clock, job_seconds=0)
    queue.submit_job("key", 0, initial_batch_size=2).cancel()
    assert await queue.submit_job("key", 1) == 1
    assert batch_sizes == [1]


async def test_parse_error_fails_only_its_own_request():
    queue = ParseQueue()
    parses = (queue.run_parser(lambda text=text: int(text), byte_count=10_000) for text in ("1", "invalid", "3"))
    first, error, last = await asyncio.gather(*parses, return_exceptions=True)
    assert (first, type(error), last) == (1, ValueError, 3)


async def test_concurrency_limit_rejects_after_timeout(monkeypatch):
    monkeypatch.setattr(scheduling, "QUEUE_TIMEOUT_SECONDS", 0.01)
    semaphore = asyncio.Semaphore(1)
    async with limit_concurrency(semaphore, "searches"):
        with pytest.raises(ApiError, match="other searches"):
            async with limit_concurrency(semaphore, "searches"):
                pass
    assert not semaphore.locked()

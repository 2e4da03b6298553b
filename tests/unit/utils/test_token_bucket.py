import time
from types import SimpleNamespace

import pytest

from nextpick.utils.token_bucket import TokenBucket


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(time=time.time, monotonic=lambda: 0)
    monkeypatch.setattr("nextpick.utils.token_bucket.time", clock)
    return clock


def test_real_time_adds_tokens_while_timestamps_are_constant(clock):
    bucket = TokenBucket(tokens_per_second=50, capacity=100)
    bucket.sample_indices(100, 0)
    clock.monotonic = lambda: 1
    assert len(bucket.sample_indices(100, 0)) == 50


def test_small_batches_are_taken_whole_at_the_limited_rate():
    bucket = TokenBucket(tokens_per_second=4, capacity=10)
    sample_sizes = [len(bucket.sample_indices(8, timestamp)) for timestamp in range(6)]
    assert sample_sizes == [8, 0, 8, 0, 8, 0]


def test_large_batch_is_sampled_evenly():
    assert TokenBucket(tokens_per_second=1, capacity=50).sample_indices(100, 0) == list(range(0, 100, 2))


def test_alternating_with_a_lagging_source_adds_no_tokens():
    bucket = TokenBucket(tokens_per_second=100, capacity=100)
    assert [len(bucket.sample_indices(100, timestamp)) for timestamp in (50, 40, 50, 40, 51)] == [100, 0, 0, 0, 100]


def test_real_time_adds_no_tokens_while_timestamps_advance(clock):
    bucket = TokenBucket(tokens_per_second=50, capacity=1000)
    bucket.sample_indices(1000, 0)
    clock.monotonic = lambda: 10
    assert len(bucket.sample_indices(1000, 1)) == 50

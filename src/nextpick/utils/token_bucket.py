"""A rate limit on a stream's own clock, so that a replay is sampled as the live stream was."""

import time
from collections.abc import Sequence

MAX_LAG_SECONDS = 600  # A longer step backwards resets the clock, which an outlier may have set.
MIN_SAMPLE_SIZE = 32  # A smaller batch is taken whole or not at all, because each sample has a fixed cost.


class TokenBucket:
    def __init__(self, tokens_per_second: float, capacity: int) -> None:
        self._tokens_per_second, self._capacity = tokens_per_second, capacity
        self._tokens, self._last_time, self._last_call_time = float(capacity), 0.0, time.monotonic()

    def sample_indices(self, count: int, timestamp: float) -> Sequence[int]:
        """Take up to `count` tokens at `timestamp`, and return that many evenly spaced indices below `count`."""
        timestamp = min(timestamp, time.time())
        previous_call_time, self._last_call_time = self._last_call_time, time.monotonic()
        elapsed_seconds = max(0.0, timestamp - self._last_time)
        if timestamp == self._last_time:  # otherwise a stream whose timestamps are only dates gets no tokens all day
            elapsed_seconds = self._last_call_time - previous_call_time
        # Forwarded events lag behind the others, and alternating between the two must not count the lag as time.
        if not 0 < self._last_time - timestamp < MAX_LAG_SECONDS:
            self._last_time = timestamp
        self._tokens = min(self._capacity, self._tokens + elapsed_seconds * self._tokens_per_second)
        taken_count = min(count, int(self._tokens)) if self._tokens >= min(count, MIN_SAMPLE_SIZE) else 0
        self._tokens -= taken_count
        return range(count) if taken_count == count else [n * count // taken_count for n in range(taken_count)]

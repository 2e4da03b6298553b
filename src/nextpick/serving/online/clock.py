"""The event time by which the online counts decay. No single client's clock can move it."""

import time
from collections import deque
from collections.abc import Sequence
from statistics import median_low

QUORUM_SIZE = 5  # the latest timestamps, whose median is the time
MAX_LATENESS_SECONDS = 24 * 3600  # an older event is stale, and has next to no weight
MIN_STALE_COUNT = 100
MAX_SESSION_LEAD_SECONDS = 30 * 60  # past the starts of the latest sessions, since one session can fill a quorum


class StreamClock:
    def __init__(self) -> None:
        self.time = 0.0  # epoch seconds; 0 before the first event
        self._timestamps: deque[float] = deque(maxlen=QUORUM_SIZE)
        self._session_starts: deque[float] = deque(maxlen=QUORUM_SIZE)
        self._stale_count = 0  # consecutive events

    def advance_time(
        self, timestamps: Sequence[float], session_starts: Sequence[float], evidence_count: float
    ) -> float:
        """Follow `timestamps`, of which `session_starts` opened a session, and return the seconds that have passed.

        The clock goes back only for a replay of an older log: when the consecutive stale events outnumber
        `evidence_count`, the weight of what has been counted so far.
        """
        self._timestamps.extend(timestamps[-QUORUM_SIZE:])
        self._session_starts.extend(session_starts)
        previous_time, new_time = self.time, min(median_low(self._timestamps), time.time())
        if self._session_starts:
            new_time = min(new_time, median_low(self._session_starts) + MAX_SESSION_LEAD_SECONDS)
        is_stale = max(timestamps) < previous_time - MAX_LATENESS_SECONDS
        self._stale_count = self._stale_count + len(timestamps) if is_stale else 0
        if new_time > previous_time or self._stale_count > max(MIN_STALE_COUNT, evidence_count):
            self.time = new_time
        return max(0.0, self.time - previous_time)

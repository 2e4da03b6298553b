"""Limits what one user contributes to online learning, however many sessions they open."""

import time

PERIOD_SECONDS = 3600  # of event time


class UserQuota:
    """Admits `max_user_count` events of each user in a window, which ends after `window_size` admitted events.

    A window also ends with its period, because a few users alone would never fill it.
    """

    def __init__(self, max_user_count: int, window_size: int) -> None:
        self._max_user_count, self._window_size = max_user_count, window_size
        self._user_counts: dict[int, int] = {}  # by a hash of the user id
        self._admitted_count, self._period = 0, 0.0

    def advance_time(self, timestamp: float) -> None:
        """Start a new window if one is due. A wrong `timestamp` cannot start more than one in a period."""
        period = min(timestamp, time.time()) // PERIOD_SECONDS
        if period > self._period or self._admitted_count >= self._window_size:
            self._user_counts, self._admitted_count, self._period = {}, 0, max(period, self._period)

    def admit_event(self, user_id: str | None) -> bool:
        if user_id:
            if (user_count := self._user_counts.get(key := hash(user_id), 0)) == self._max_user_count:
                return False
            self._user_counts[key] = user_count + 1
        self._admitted_count += 1
        return True

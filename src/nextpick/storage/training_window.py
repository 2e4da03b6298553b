"""The training window: the oldest time from which a round uses the history's events."""

from datetime import UTC, datetime
from math import inf

import polars as pl

from nextpick.config.settings import Duration
from nextpick.data.event_files import EFFECTIVE_TIME

DEFAULT_EVENT_COUNT = 1_000_000
DEFAULT_DURATION = Duration(90 * 86400)
MAX_CLOCK_SKEW_SECONDS = 86400


class TrainingWindow:
    """A time window that starts `duration` seconds before an anchor event.

    With a `duration`, the anchor is the newest event. With None it is the `DEFAULT_EVENT_COUNT`th newest, so that
    neither sparse data nor a few events after a long gap leave the window nearly empty.
    """

    def __init__(self, duration: float | None) -> None:
        self._duration = DEFAULT_DURATION if duration is None else Duration(duration)
        self._anchor_rank = DEFAULT_EVENT_COUNT if duration is None else 1
        self._is_default = duration is None
        self._newest_times = pl.Series(dtype=pl.Float64)
        self.start_time = -inf

    def observe_events(self, events: pl.DataFrame) -> None:
        """Advance `start_time`, which never decreases. Undated and future-dated events cannot be the anchor."""
        has_valid_time = pl.col("timestamp") <= pl.col("arrived") + MAX_CLOCK_SKEW_SECONDS
        times = events.select(EFFECTIVE_TIME.filter(has_valid_time)).to_series()
        self._newest_times = pl.concat([self._newest_times, times]).top_k(self._anchor_rank)
        if len(self._newest_times) == self._anchor_rank:
            self.start_time = float(self._newest_times.to_numpy().min()) - self._duration

    def describe_limit(self) -> str:
        """Return the reason why events before `start_time` are excluded."""
        if self._is_default:
            rule = f"the default window is the newest {self._anchor_rank} events and {self._duration.to_text()} more"
        else:
            rule = f"train_window is {self._duration.to_text()}, counted back from the newest event"
        return f"they are from before {format_time(self.start_time)}, and {rule}"


def format_time(epoch_seconds: float) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"

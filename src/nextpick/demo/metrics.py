"""The demo's throughput and latency, measured as a client would, and their summary with the hit rates."""

import time
from collections import deque
from math import inf
from typing import Any

import numpy as np

from nextpick.demo.hit_rates import HitRateTracker, compute_hit_rates
from nextpick.records.events import Recommendation

LATENCY_WINDOW_SIZE = 1500  # events


class DemoMetrics:
    def __init__(self, list_length: int) -> None:
        self._list_length, self.hit_rates = list_length, HitRateTracker()
        self.pending_events: dict[str, tuple[float, str]] = {}  # event id -> send time and item id
        self.start_time, self.last_dashboard_time = time.monotonic(), -inf
        self.end_time: float | None = None
        self.sent_count = 0
        self.latencies: list[float] = []
        self.latest_responses: deque[tuple[str, Recommendation]] = deque(maxlen=6)  # each with its event's item id

    def track_event(self, event: dict[str, Any]) -> dict[str, Any]:
        """Record that `event` is being sent, and return it with a numeric `event_id`."""
        self.sent_count += 1
        self.pending_events[str(self.sent_count)] = time.monotonic(), event["item_id"]
        return event | {"event_id": str(self.sent_count)}

    def record_response(self, response: Recommendation) -> None:
        if pending := self.pending_events.pop(response.event_id or "", None):
            send_time, item_id = pending
            self.latencies.append(time.monotonic() - send_time)
            self.latest_responses.append((item_id, response))
        elif response.event_id and not response.event_id.isdecimal():  # the demo's own have a numeric id or none
            self.last_dashboard_time = time.monotonic()

    def format_summary(self, whole_run: bool = False) -> str:
        latencies = self.latencies if whole_run else self.latencies[-LATENCY_WINDOW_SIZE:]
        p50_ms, p99_ms = np.percentile(latencies or [0], [50, 99]) * 1000
        rates = compute_hit_rates(self.hit_rates.totals.values()) if whole_run else self.hit_rates.get_recent_rates()
        summary = (
            f"{len(self.latencies) / ((self.end_time or time.monotonic()) - self.start_time):,.0f} events a second | "
            f"latency p50 {p50_ms:.1f} ms, p99 {p99_ms:.1f} ms"
        )
        if not rates.case_count:
            return summary
        return (
            f"{summary} | hit rate@{self._list_length} {rates.published:.1%}, "
            f"without the ranker {rates.release_alone:.1%}, popularity {rates.popularity:.1%}"
        )

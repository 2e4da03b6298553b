"""The demo's hit rates. They are the worker's own, since a client sees no list of the release alone."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from nextpick.experiments.online_metrics import OnlineMetrics

WINDOW_SIZE = 1000  # cases behind the live hit rates
RECOVERY_FRACTION = 0.8  # of the published lists' hit rate in the first phase
RETRAINING_FACTOR = 2  # by which a retrained release must exceed the stale one


class HitRates(NamedTuple):
    case_count: int
    published: float
    release_alone: float
    popularity: float


class HitRateTracker:
    """Sums the online metrics of one feed by phase of the traffic and by release."""

    def __init__(self) -> None:
        self.totals: dict[tuple[str, str | None], OnlineMetrics] = {}  # by phase and release id
        self.phase = ""
        self._recent: deque[OnlineMetrics] = deque()
        self._promoted_ids: set[str | None] = set()
        self._spans_phases = False

    def start_phase(self, phase: str) -> None:
        self._spans_phases, self.phase = bool(self.phase), phase

    def record_feedback(self, record_metrics: list[OnlineMetrics]) -> None:
        """Add the metrics of one feedback record. The first after a change of phase spans both, and is skipped."""
        if not record_metrics:
            return
        if self._spans_phases:
            self._spans_phases = False
            self._recent.clear()
            return
        for metrics in record_metrics:
            self.totals.setdefault((self.phase, metrics.release_id), OnlineMetrics(*metrics.key)).add_metrics(metrics)
            self._recent.append(metrics)
            if metrics.role in ("live", "control"):
                self._promoted_ids.add(metrics.release_id)
        while sum(each.case_count for each in self._recent) - self._recent[0].case_count >= WINDOW_SIZE:
            self._recent.popleft()

    def get_recent_rates(self) -> HitRates:
        return compute_hit_rates(self._recent)

    def has_ranker_recovered(self) -> bool:
        """Return whether the published lists, but not the release alone, are back at RECOVERY_FRACTION."""
        initial_phase = next((phase for phase, _ in self.totals), self.phase)
        if initial_phase == self.phase or self._spans_phases:
            return False
        initial = compute_hit_rates(each for (phase, _), each in self.totals.items() if phase == initial_phase)
        recent, threshold = self.get_recent_rates(), RECOVERY_FRACTION * initial.published
        return recent.case_count >= WINDOW_SIZE and recent.published >= threshold > recent.release_alone

    def has_retrained_release(self) -> bool:
        """Return whether a promoted release has, alone, RETRAINING_FACTOR times the hit rate of this phase's first."""
        measured = [
            each for (phase, _), each in self.totals.items() if phase == self.phase and each.case_count >= WINDOW_SIZE
        ]
        return any(
            each.release_id in self._promoted_ids and each.hit_rate > RETRAINING_FACTOR * measured[0].hit_rate
            for each in measured[1:]
        )


def compute_hit_rates(parts: Iterable[OnlineMetrics]) -> HitRates:
    total = OnlineMetrics(None, "live")
    for metrics in parts:
        total.add_metrics(metrics)
    return HitRates(
        total.case_count,
        total.published_hit_count / max(1, total.published_case_count),
        total.hit_rate,
        total.popularity_hit_count / max(1, total.popularity_case_count),
    )

"""A simulated canary, which the trainer's sequential test evaluates after every few sessions."""

from typing import NamedTuple

import numpy as np

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.experiments.sequential_test import evaluate_canary
from nextpick.releases.rollouts import CanaryConfig
from nextpick.sessions.session import Session

SESSIONS_PER_EVALUATION = 10  # in each variant


class CanaryOutcome(NamedTuple):
    rolled_back: bool
    case_count: int  # of the canary, when the test ended


def simulate_canary(
    hit_rate: float, relative_change: float, max_case_count: int, has_deadline: bool, seed: int
) -> CanaryOutcome:
    """Simulate a canary whose hit rate is `hit_rate * (1 + relative_change)`, against a control at `hit_rate`.

    Sessions differ in length and in hit rate, so the cases of one session are strongly correlated.
    """
    rng = np.random.default_rng(seed)
    canary, control = OnlineMetrics("new", "canary"), OnlineMetrics("old", "control")
    config = CanaryConfig(1, 50, start_time=0, deadline=1 if has_deadline else None)
    while canary.case_count < max_case_count:
        for metrics, rate in (canary, hit_rate * (1 + relative_change)), (control, hit_rate):
            lengths = rng.geometric(0.25, SESSIONS_PER_EVALUATION)
            draws = rng.random(lengths.sum())
            session_hit_rates = rng.beta(3 * rate, 3 - 3 * rate, SESSIONS_PER_EVALUATION)
            hits = iter((draws < session_hit_rates.repeat(lengths)).tolist())
            for length in lengths.tolist():
                session = Session()
                for _ in range(length):
                    metrics.record_case(session, next(hits))
        if verdict := evaluate_canary(config, canary, control, now=0):
            return CanaryOutcome(verdict.state == "rolled_back", canary.case_count)
    return CanaryOutcome(False, canary.case_count)

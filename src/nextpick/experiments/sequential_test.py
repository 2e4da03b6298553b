"""Decides on a canary from its online metrics and those of the control. It is valid at any time, however often."""

from math import inf, sqrt
from typing import Literal, NamedTuple

import msgspec

from nextpick.experiments.mixture_test import compute_critical_value
from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.releases.rollouts import CanaryConfig

# The probability that the test ever finds two equal variants different. Half of those errors are rollbacks.
ALPHA = 0.05
TARGET_RELATIVE_DROP = 0.2  # the drop in hit rate that the test detects fastest
MIN_SESSION_COUNT = 100  # in each variant, for the normal approximation
MIN_WIN_SESSION_COUNT = 30  # Lower, because a win changes only the reason given for a promotion.
# Relative to the control's hit rate. At this limit, TARGET_RELATIVE_DROP is 5.7 standard errors.
MAX_STANDARD_ERROR = 0.035
TRAFFIC_ESTIMATION_SECONDS = 15
WORKER_TIMEOUT_SECONDS = 10  # A worker with no heartbeat for this long counts as stopped.
NO_WORKER_TIMEOUT_SECONDS = 30
MAX_OVERTIME_SECONDS = 60  # after the deadline, for workers that keep starting and stopping


class CanaryVerdict(NamedTuple):
    state: Literal["live", "rolled_back", "stored"]
    reason: str


class WorkerEvidence(NamedTuple):
    """What the heartbeats of the workers that serve a feed show about its canary."""

    worker_count: int = 0
    loaded_count: int = 0  # of those, the workers that have loaded the canary
    stable_seconds: float = 0  # for how long `worker_count > 0` and `is_loaded` have had their present values
    observed_seconds: float = 0  # for how long this trainer has observed the canary
    feedback_error: str = ""

    @property
    def is_loaded(self) -> bool:
        return 0 < self.worker_count == self.loaded_count


NO_EVIDENCE = WorkerEvidence()


def evaluate_canary(
    config: CanaryConfig,
    canary: OnlineMetrics,
    control: OnlineMetrics,
    now: float,
    workers: WorkerEvidence = NO_EVIDENCE,
) -> CanaryVerdict | None:
    """Return the verdict at the epoch time `now`, or None if the canary should continue."""
    summary = (
        f"hit rate {canary.hit_rate:.3f} against {control.hit_rate:.3f} over {canary.session_count} canary sessions"
    )
    if is_canary_worse(canary, control):
        return CanaryVerdict("rolled_back", f"significantly worse than the live release: {summary}")
    if config.deadline is None:
        return None
    win_reason = _is_canary_better(canary, control) and f"significantly better than the live release: {summary}"
    # The metrics alone show that some worker serves the canary, unless a heartbeat shows that another cannot.
    is_precise = _compute_difference_variance(canary, control) ** 0.5 <= MAX_STANDARD_ERROR * control.hit_rate
    if is_precise and workers.loaded_count == workers.worker_count:
        return CanaryVerdict("live", win_reason or f"passed the gate and its canary: {summary}")
    if not workers.is_loaded:
        return _evaluate_unloaded_canary(workers, now - config.deadline)
    # The time before the workers loaded the canary gives no information about the traffic.
    elapsed, session_count = workers.stable_seconds, min(canary.session_count, control.session_count)
    projected_count = session_count * (1 + (config.deadline - now) / max(elapsed, 1e-9))
    # Every running worker sends a heartbeat within WORKER_TIMEOUT_SECONDS, even one that cannot load the canary.
    is_expired = now >= config.deadline and elapsed >= WORKER_TIMEOUT_SECONDS
    if is_expired or (elapsed >= TRAFFIC_ESTIMATION_SECONDS and projected_count < MIN_SESSION_COUNT):
        untested_reason = f"passed the gate; its canary had too little traffic or time to test: {summary}"
        return CanaryVerdict("live", win_reason or untested_reason)
    return None


def is_canary_worse(canary: OnlineMetrics, control: OnlineMetrics) -> bool:
    return _has_lower_hit_rate(canary, control, MIN_SESSION_COUNT)


def _is_canary_better(canary: OnlineMetrics, control: OnlineMetrics) -> bool:
    return _has_lower_hit_rate(control, canary, MIN_WIN_SESSION_COUNT)


def _has_lower_hit_rate(variant: OnlineMetrics, reference: OnlineMetrics, min_session_count: int) -> bool:
    """Apply the mixture sequential probability ratio test (Robbins 1970), which is valid under repeated testing."""
    variance = _compute_difference_variance(variant, reference, min_session_count)
    drop = reference.hit_rate - variant.hit_rate
    if variance == inf or drop <= 0:
        return False
    prior = (TARGET_RELATIVE_DROP * reference.hit_rate) ** 2
    return drop >= compute_critical_value(variance, prior, ALPHA) * sqrt(variance)


def _compute_difference_variance(
    canary: OnlineMetrics, control: OnlineMetrics, min_session_count: int = MIN_SESSION_COUNT
) -> float:
    """Return the variance of the difference in hit rate under the null hypothesis.

    A session is one observation, because its cases are correlated.
    """
    if min(canary.session_count, control.session_count) < min_session_count:
        return inf
    pooled = msgspec.structs.replace(canary)
    pooled.add_metrics(control)
    rate = pooled.hit_rate
    residuals = pooled.hits_squared - 2 * rate * pooled.cases_times_hits + rate**2 * pooled.cases_squared
    return max(residuals / pooled.case_count * (1 / canary.case_count + 1 / control.case_count), 1e-12)


def _evaluate_unloaded_canary(workers: WorkerEvidence, overtime_seconds: float) -> CanaryVerdict | None:
    """Decide on a canary that is not known to be loaded by every worker. Such a canary is never promoted."""
    is_timed_out = min(overtime_seconds, workers.observed_seconds) >= MAX_OVERTIME_SECONDS
    if not workers.worker_count:
        if is_timed_out or workers.stable_seconds >= NO_WORKER_TIMEOUT_SECONDS:
            cause = workers.feedback_error or "no worker of this feed sent a heartbeat"
            reason = f"passed the gate, but its canary has no evidence: {cause}; see `nextpick releases promote`"
            return CanaryVerdict("stored", reason)
    elif is_timed_out or (overtime_seconds >= 0 and workers.stable_seconds >= WORKER_TIMEOUT_SECONDS):
        failed_count = workers.worker_count - workers.loaded_count
        reason = f"{failed_count} of {workers.worker_count} workers did not load it in canary_time"
        return CanaryVerdict("rolled_back", reason)
    return None

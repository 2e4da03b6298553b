"""The sequential test on a canary, and the running sums that it reads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextpick.experiments.online_metrics import MAX_CASES_PER_SESSION, OnlineMetrics
from nextpick.experiments.sequential_test import WorkerEvidence, evaluate_canary, is_canary_worse
from nextpick.releases.rollouts import CanaryConfig
from nextpick.sessions.session import FeedState
from tests.support.canary_simulation import simulate_canary

AUTOMATIC_CANARY = CanaryConfig(1, 10, start_time=0, deadline=600)


def record_sessions(session_ranks):
    metrics = OnlineMetrics("release", "canary")
    for ranks in session_ranks:
        state = FeedState()
        for rank in ranks:
            metrics.record_case(state, rank)
    return metrics


def make_evidence(seconds, worker_count=2, loaded_count=2):
    return WorkerEvidence(worker_count, loaded_count, stable_seconds=seconds, observed_seconds=seconds)


@given(st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=30), min_size=1))
def test_running_sums_equal_sums_over_finished_sessions(session_ranks):
    metrics = record_sessions(session_ranks)
    counted = [ranks[:MAX_CASES_PER_SESSION] for ranks in session_ranks]
    cases, hits = np.array([(len(ranks), np.count_nonzero(ranks)) for ranks in counted]).T
    assert (metrics.session_count, metrics.case_count, metrics.hit_count) == (len(counted), cases.sum(), hits.sum())
    assert (metrics.cases_squared, metrics.hits_squared) == (cases @ cases, hits @ hits)
    assert metrics.cases_times_hits == cases @ hits
    assert metrics.reciprocal_rank_sum == pytest.approx(sum(1 / rank for ranks in counted for rank in ranks if rank))


@pytest.mark.parametrize(("session_length", "is_significant"), [(1, True), (20, False)])
def test_correlated_cases_are_weaker_evidence(session_length, is_significant):
    session_count = 2000 // session_length
    canary, control = (
        record_sessions([index < hit_rate * session_count] * session_length for index in range(session_count))
        for hit_rate in (0.42, 0.5)
    )
    assert is_canary_worse(canary, control) == is_significant


def test_equal_release_is_rarely_rolled_back():
    assert sum(simulate_canary(0.5, 0, 5000, False, seed).rolled_back for seed in range(100)) <= 5


def test_worse_release_is_nearly_always_rolled_back():
    assert sum(simulate_canary(0.5, -0.2, 3000, True, seed).rolled_back for seed in range(100)) >= 90


@pytest.mark.parametrize(
    ("session_ranks", "undecided_time", "promotion_time"),
    [([[1]], 5, 20), ([[1], [0]] * 10, 20, 600)],
    ids=["too little traffic", "deadline"],
)
def test_canary_without_enough_sessions_is_promoted(session_ranks, undecided_time, promotion_time):
    metrics = record_sessions(session_ranks)
    assert evaluate_canary(AUTOMATIC_CANARY, metrics, metrics, undecided_time, make_evidence(undecided_time)) is None
    verdict = evaluate_canary(AUTOMATIC_CANARY, metrics, metrics, promotion_time, make_evidence(promotion_time))
    assert verdict.state == "live"


@pytest.mark.parametrize(
    ("canary_hit_count", "expected_reason"), [(40, "significantly better than"), (8, "too little traffic")]
)
def test_promotion_reason_distinguishes_clear_win_from_lack_of_traffic(canary_hit_count, expected_reason):
    canary, control = (record_sessions([index < count] for index in range(60)) for count in (canary_hit_count, 6))
    verdict = evaluate_canary(AUTOMATIC_CANARY, canary, control, 600, make_evidence(600))
    assert verdict.state == "live" and expected_reason in verdict.reason


def test_canary_without_deadline_is_never_promoted():
    metrics = record_sessions([[1]])
    assert evaluate_canary(CanaryConfig(1, 10, start_time=0), metrics, metrics, 10**6, make_evidence(10**6)) is None


@pytest.mark.parametrize(
    ("now", "workers", "expected_state"),
    [
        pytest.param(20, make_evidence(20, 0, 0), None, id="no heartbeat yet"),
        pytest.param(30, make_evidence(30, 0, 0), "stored", id="no workers"),
        pytest.param(500, make_evidence(500, 2, 1), None, id="one worker still loading"),
        pytest.param(600, make_evidence(600, 2, 1), "rolled_back", id="one worker never loaded it"),
        pytest.param(100, make_evidence(5), None, id="loaded late"),
        pytest.param(9000, make_evidence(1, 0, 0), None, id="trainer started after the deadline"),
        pytest.param(9000, make_evidence(1, 1, 1), None, id="heartbeats still outstanding"),
        pytest.param(660, WorkerEvidence(0, 0, 1, 660), "stored", id="worker in a restart loop"),
    ],
)
def test_canary_without_traffic_is_not_promoted_before_every_worker_has_loaded_it(now, workers, expected_state):
    verdict = evaluate_canary(AUTOMATIC_CANARY, record_sessions([]), record_sessions([]), now, workers)
    assert (verdict and verdict.state) == expected_state

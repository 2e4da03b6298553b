"""The gate's paired comparison, on ranks with a known answer."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

from nextpick.config.settings import Settings
from nextpick.data.chunked_frames import to_chunked_frame
from nextpick.data.sequences import sessionize, split_newest_sessions
from nextpick.data.splits import ValidationSplit
from nextpick.evaluation.cases import MISS_RANK
from nextpick.evaluation.confidence_intervals import estimate_mean
from nextpick.training import gate
from tests.support.synthetic_events import build_event_frame, generate_ring_events

CASE_COUNT = 501


@pytest.fixture
def get_failures(monkeypatch, ascending_release, descending_release):
    """Return a function that evaluates a candidate and a live release that hit the cases at the given indices."""

    def get_failures(candidate_hits, live_hits, cases_per_session=1, is_enforced=True):
        def get_ranks(cases, release, settings):
            hits = live_hits if release is ascending_release else candidate_hits
            return np.where(np.isin(np.arange(len(cases)), hits), 1, MISS_RANK)

        monkeypatch.setattr(gate, "rank_with_release", get_ranks)
        rows = [
            {"session_id": f"session-{index}", "item_id": f"item-{index}-{step}"}
            for index in range(1 + CASE_COUNT // cases_per_session)
            for step in range(1 + cases_per_session)
        ]
        sessions, settings = sessionize(build_event_frame(rows), 1800), Settings(gate_sessions=CASE_COUNT)
        split = ValidationSplit(to_chunked_frame(sessions), sessions.filter(sessions["session"] > 0))
        release_gate = gate.Gate(split, ascending_release, settings.get_feed("next"), settings, is_enforced)
        return release_gate.evaluate_candidate(descending_release).failures

    return get_failures


@pytest.mark.parametrize("candidate_hits", [range(77), range(20, 97)], ids=["subset", "partly different"])
def test_77_against_80_hits_of_501_passes(get_failures, candidate_hits):
    assert get_failures(candidate_hits, range(80)) == {}


def test_consistent_loss_is_rejected(get_failures):
    expected = "worse than the live release on 501 held-out cases: recall@20 0.1397 against 0.1597"
    assert get_failures(range(70), range(80)) == {"live": expected}


def test_same_loss_within_one_session_passes(get_failures):
    assert get_failures(range(70), range(80), cases_per_session=10) == {}


def test_unenforced_gate_accepts_a_ranking_loss(get_failures):
    assert get_failures(range(70), range(80), is_enforced=False) == {}


def test_lower_bound_equals_that_of_a_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 30))
    estimate = estimate_mean(first - second, np.arange(30))
    assert estimate.value - estimate.margin == pytest.approx(ttest_rel(first, second).confidence_interval().low)


@pytest.mark.parametrize(("session_count", "test_count"), [(200, 100), (240, 100), (600, 200)])
def test_calibration_and_test_sessions_are_disjoint(session_count, test_count):
    sessions = sessionize(generate_ring_events(1, session_count=session_count), 1800)
    split = ValidationSplit(to_chunked_frame(sessions), split_newest_sessions(sessions, 0.5).newest)
    calibration, test = (set(frame["session"]) for frame in split.split_for_gate(100))
    assert (len(test), len(calibration | test)) == (test_count, session_count // 2)
    assert not calibration & test

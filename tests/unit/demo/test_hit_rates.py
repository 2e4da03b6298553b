import pytest

from nextpick.demo.hit_rates import HitRates, HitRateTracker
from nextpick.experiments.online_metrics import OnlineMetrics


def build_record(published_hit_count, release_hit_count, release_id="stale", role="live"):
    """Return the metrics of a feedback record of 1,000 cases."""
    metrics = OnlineMetrics(release_id, role, case_count=1000, hit_count=release_hit_count)
    metrics.published_case_count, metrics.published_hit_count = 1000, published_hit_count
    metrics.popularity_case_count, metrics.popularity_hit_count = 100, 25
    return [metrics]


@pytest.fixture
def tracker():
    """The hit rate was 70% before a shift, and is now 30% with the ranker and 10% without."""
    tracker = HitRateTracker()
    tracker.start_phase("old")
    tracker.record_feedback(build_record(700, 700))
    tracker.start_phase("new")
    tracker.record_feedback(build_record(600, 400))
    tracker.record_feedback(build_record(300, 100))
    return tracker


def test_recent_rates_cover_the_last_window(tracker):
    tracker.record_feedback(build_record(450, 80))
    assert tracker.get_recent_rates() == HitRates(1000, published=0.45, release_alone=0.08, popularity=0.25)


def test_record_that_spans_two_phases_counts_in_neither(tracker):
    assert {phase: each.hit_count for (phase, _), each in tracker.totals.items()} == {"old": 700, "new": 100}


@pytest.mark.parametrize(("hit_counts", "expected"), [((550, 100), False), ((570, 100), True), ((650, 650), False)])
def test_ranker_recovers_at_80_percent_while_release_is_below(tracker, hit_counts, expected):
    tracker.record_feedback(build_record(*hit_counts))
    assert tracker.has_ranker_recovered() == expected


@pytest.mark.parametrize(
    ("release_hit_count", "role", "expected"), [(600, "live", True), (600, "canary", False), (150, "live", False)]
)
def test_retrained_release_must_be_promoted_and_accurate_alone(tracker, release_hit_count, role, expected):
    tracker.record_feedback(build_record(650, release_hit_count, "retrained", role))
    assert tracker.has_retrained_release() == expected

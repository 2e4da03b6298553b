"""The hit rates of the published lists, of the release alone, and of popularity."""

import pytest

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.streams.http.dashboard.sampler import ACCURACY_COUNTER_NAMES, MetricsSampler
from nextpick.streams.worker.metrics import WorkerMetrics
from tests.support.serving import StreamHarness


def drain_live_metrics(harness):
    [metrics] = harness.router.drain_metrics()
    return metrics


def test_hit_on_item_that_the_release_lacks_counts_only_as_published(ascending_release):
    harness = StreamHarness(ascending_release, count=2, explore=0.5).describe_all_items()
    harness.catalogue.put_item({"item_id": "item-new", "categories": ["c3"]})
    harness.match_new_items()
    harness.send_views(("a", 32), ("b", 32), ("c", 32))
    harness.send_views(("a", "new"), ("b", 33), ("c", "other"))
    metrics = drain_live_metrics(harness)
    assert (metrics.case_count, metrics.hit_count, metrics.reciprocal_rank_sum) == (3, 1, 1)
    assert (metrics.published_case_count, metrics.published_hit_count) == (3, 2)
    assert metrics.published_reciprocal_rank_sum == 1.5


@pytest.mark.parametrize(
    ("exclude", "expected_hits"), [("none", [1, 1, 0, 0]), ("current", [1, 0, 1, 0]), ("seen", [0, 0, 1, 1])]
)
def test_popularity_baseline_applies_the_exclusions(ascending_release, exclude, expected_hits):
    hits = []
    for target in 1, 2, 3, 4:
        harness = StreamHarness(ascending_release, count=2, exclude=exclude)
        harness.add_trending_items([f"item-{number}" for number in range(1, 6) for _ in range(30 - 5 * number)])
        harness.send_views(("s", 1), ("s", 2))
        harness.router.drain_metrics()
        harness.send_views(("s", target))
        metrics = drain_live_metrics(harness)
        assert metrics.popularity_case_count == 1
        hits.append(metrics.popularity_hit_count)
    assert hits == expected_hits


def test_event_does_not_make_itself_popular(ascending_release):
    harness = StreamHarness(ascending_release)
    for item in range(10):
        harness.send_views(("s", item))
    metrics = drain_live_metrics(harness)
    assert (metrics.popularity_case_count, metrics.popularity_hit_count) == (9, 0)


def test_release_alone_gets_no_credit_for_hits_of_ranker(ascending_release):
    harness = StreamHarness(ascending_release, count=1).activate_ranker()
    harness.router.drain_metrics()
    harness.send_views(("a", 3), ("b", 3), ("c", 3))
    harness.send_views(("a", 20), ("b", 20), ("c", 4))
    metrics = drain_live_metrics(harness)
    assert (metrics.case_count, metrics.published_hit_count, metrics.hit_count) == (3, 2, 1)


def test_shadow_is_scored_without_ranker(ascending_release):
    harness = StreamHarness(ascending_release, count=1, shadow_percent=100).activate_ranker()
    harness.install_releases(harness.live, shadow=harness.load_release(ascending_release))
    harness.send_views(("s", 3), ("s", 20), ("s", 37), ("s", 38))
    harness.router.shadow.score_pending_cases(is_idle=True)
    assert (harness.router.shadow.metrics.case_count, harness.router.shadow.metrics.hit_count) == (3, 1)


def test_ranker_keeps_what_it_learned_through_swap(ascending_release, descending_release):
    harness = StreamHarness(ascending_release, count=1).activate_ranker()
    harness.install_releases(harness.load_release(descending_release))
    assert [record.items for record in harness.send_views(("a", 3), ("b", 30))] == [["item-20"], ["item-47"]]


def test_dashboard_sample_has_each_prometheus_counter():
    sampler = MetricsSampler(metrics := WorkerMetrics())
    counts = {"case_count": 9, "published_hit_count": 7, "hit_count": 5, "popularity_case_count": 3}
    metrics.record_online_metrics("next", OnlineMetrics("release", "live", popularity_hit_count=1, **counts))
    sampler.take_sample()
    increases = sampler.samples[-1].increases
    assert [increases[name][0].count for name in ACCURACY_COUNTER_NAMES] == [9, 7, 5, 3, 1]

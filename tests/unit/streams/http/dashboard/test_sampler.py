from nextpick.streams.http.dashboard.sampler import MetricsSampler, SeriesIncrease
from nextpick.streams.worker.metrics import WorkerMetrics


def test_sample_covers_only_interval_since_previous_sample():
    sampler = MetricsSampler(metrics := WorkerMetrics())
    metrics.latency_seconds.observe([30] * 1000)
    metrics.record_recommendations("next", 7, 7)
    sampler.take_sample()
    metrics.latency_seconds.observe([0.0025] * 98 + [0.3] * 2)
    metrics.record_recommendations("next", 5, 0)
    sampler.take_sample()
    sampler.take_sample()
    _, busy_sample, idle_sample = sampler.samples
    assert 0.002 < busy_sample.p50_seconds < 0.003 and 0.25 < busy_sample.p99_seconds < 0.5
    assert busy_sample.increases["recommendations"] == [SeriesIncrease({"feed": "next"}, 5)]
    assert not busy_sample.increases["fallbacks"]
    assert idle_sample.p50_seconds is None and not any(idle_sample.increases.values())

"""The worker's Prometheus metrics."""

import time
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from nextpick.experiments.online_metrics import OnlineMetrics
from nextpick.storage.object_names import get_age_seconds

LATENCY_BUCKETS = 0.001, 0.002, 0.003, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60
SIZE_BUCKETS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
MAX_PENDING_VALUES = 4096


class BatchHistogram(Collector):
    """Takes values a batch at a time. The library's histogram costs a microsecond for each value."""

    def __init__(self, name: str, description: str, upper_bounds: Sequence[float]) -> None:
        self._name, self._description, self.upper_bounds = f"nextpick_{name}", description, upper_bounds
        self._bucket_counts, self._sum = np.zeros(len(upper_bounds) + 1, np.int64), 0.0
        self._pending_values: list[float] = []

    def observe(self, values: Sequence[float]) -> None:
        self._pending_values += values
        if len(self._pending_values) > MAX_PENDING_VALUES:
            self.get_bucket_counts()

    def get_bucket_counts(self) -> np.ndarray:
        """Return the non-cumulative count for each of `upper_bounds`, and then the count of larger values."""
        values, self._pending_values = np.array(self._pending_values, np.float64).clip(0), []
        buckets = np.searchsorted(self.upper_bounds, values)
        self._bucket_counts += np.bincount(buckets, minlength=len(self._bucket_counts))
        self._sum += float(values.sum())
        return self._bucket_counts.copy()

    def collect(self) -> Iterator[HistogramMetricFamily]:
        labels = [*map(str, map(float, self.upper_bounds)), "+Inf"]
        buckets = list(zip(labels, self.get_bucket_counts().cumsum().tolist(), strict=True))
        yield HistogramMetricFamily(self._name, self._description, buckets, self._sum)


class WorkerMetrics:
    """Each public attribute but `registry` is the metric of that name, without the prefix `nextpick_`."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        counter, gauge, histogram = self._add_counter, self._add_gauge, self._add_histogram
        self.answered = counter("answered", "Events answered.")
        self.recommendations = counter("recommendations", "Recommendations sent.", "feed")
        self.impressions = counter("impressions", "Responses logged because their request has a placement.")
        self.fallbacks = counter("fallbacks", "Recommendations that consist of trending items.", "feed")
        self.unknown_items = counter("unknown_items", "Events whose item the release does not know.", "feed")
        self.duplicates = counter("duplicates", "Events skipped because their session has that event_id.")
        self.ignored = counter("ignored", "Records skipped because their event type is ignored.")
        self.erased = counter("erased", "Events skipped because their user has been erased.")
        self.replays = counter("replays", "Events read again after a crash or rebalance, and skipped.")
        self.forwarded = counter("forwarded", "Events forwarded to their session's partition.")
        self.dead_letters = counter("dead_letters", "Records that could not be read.")
        self.truncations = counter("truncations", "Times that a record was halved to fit its topic.", "topic")
        self.lost = counter("lost", "Records that Kafka deleted unread.")
        self.release_swaps = counter("release_swaps", "Changes of the live, canary or shadow release.")
        self.release_load_failures = counter("release_load_failures", "Attempts to load a release that failed.")
        self.store_failures = counter("store_failures", "Attempts to read the rollout log that failed.")
        self.shadow_dropped = counter("shadow_dropped", "Sampled shadow cases dropped under load.")
        self.owner_failures = counter("owner_failures", "HTTP responses computed without the owner's state.")
        self.shared_observations = counter("shared_observations", "Observations read from the counts topic.")
        self.invalid_count_messages = counter("invalid_count_messages", "Messages of the counts topic skipped.")
        labels = "feed", "role", "release"
        self.judged_clicks = counter("judged_clicks", "Events scored against the preceding recommendations.", *labels)
        self.hits = counter("hits", "Scored events whose item had been recommended.", *labels)
        self.release_hits = counter("release_hits", "Scored events that the release alone predicted.", *labels)
        self.popularity_cases = counter("popularity_cases", "Scored events sampled for the baseline.", *labels)
        self.popularity_hits = counter("popularity_hits", "Sampled events whose item was trending.", *labels)
        self.lag = gauge("lag", "Records of this worker's partitions that it has not fetched.")
        self.sessions = gauge("sessions", "Sessions, in memory or on disk.")
        self.profiles = gauge("profiles", "Users' profiles, in memory or on disk.")
        self.state_failing_partitions = gauge("state_failing_partitions", "Partitions that cannot be written to disk.")
        self.catalogue_items = gauge("catalogue_items", "Items for which the worker has metadata.")
        self.counted_items = gauge("counted_items", "Items that have online counts.")
        self.ranker_active = gauge("ranker_active", "1 while the online ranker beats the release alone.", "feed")
        self.releases_in_step = gauge("releases_in_step", "1 if the worker serves what the rollout logs name.")
        self.feeds_mismatch = gauge("feeds_mismatch", "1 while the group's workers have different feeds.")
        self.execution_provider = gauge("execution_provider", "1 for the ONNX Runtime provider in use.", "provider")
        self.release = gauge("release", "1 for each loaded release.", *labels)
        self.release_age_seconds = gauge("release_age_seconds", "Time since each loaded release was created.", *labels)
        self.latency_seconds = histogram("latency_seconds", "From an event's Kafka timestamp to its response.")
        self.http_seconds = histogram("http_seconds", "Time to answer an HTTP request for recommendations.")
        self.batch_size = histogram("batch_size", "Events answered together.", SIZE_BUCKETS)
        self._get_feed_counters = cache(lambda feed: (self.recommendations.labels(feed), self.fallbacks.labels(feed)))
        # The (feed, role, release id) labels that have series.
        self._loaded_labels: set[tuple[str, str, str]] = set()
        self._scored_labels: set[tuple[str, str, str | None]] = set()

    def record_batch(self, record_times: list[float]) -> None:
        """Count the answered events that have `record_times`, in epoch seconds or negative if unknown."""
        if record_times:
            now = time.time()
            self.answered.inc(len(record_times))
            self.batch_size.observe((len(record_times),))
            self.latency_seconds.observe([now - record_time for record_time in record_times if record_time > 0])

    def record_recommendations(self, feed: str, count: int, fallback_count: int) -> None:
        recommendations, fallbacks = self._get_feed_counters(feed)
        recommendations.inc(count)
        if fallback_count:
            fallbacks.inc(fallback_count)

    def record_online_metrics(self, feed: str, online_metrics: OnlineMetrics) -> None:
        self._scored_labels.add(labels := (feed, online_metrics.role, online_metrics.release_id))
        for counter, count in self._list_online_counts(online_metrics):
            counter.labels(*labels).inc(count)

    def add_release(self, feed: str, role: str, release_id: str) -> None:
        self._loaded_labels.add((feed, role, release_id))
        self.release.labels(feed, role, release_id).set(1)
        self.release_age_seconds.labels(feed, role, release_id).set_function(partial(get_age_seconds, release_id))

    def remove_release(self, feed: str, role: str, release_id: str) -> None:
        self._loaded_labels.remove((feed, role, release_id))
        self.release.remove(feed, role, release_id)
        self.release_age_seconds.remove(feed, role, release_id)

    def remove_unloaded_series(self) -> None:
        """Remove the counters of releases that are no longer loaded, which would otherwise accumulate."""
        loaded_ids = {release_id for _, _, release_id in self._loaded_labels}
        for feed, role, release_id in list(self._scored_labels):
            if release_id not in loaded_ids:
                self._scored_labels.remove((feed, role, release_id))
                for counter, _ in self._list_online_counts(OnlineMetrics(release_id, "live")):
                    counter.remove(feed, role, release_id)

    def _list_online_counts(self, metrics: OnlineMetrics) -> list[tuple[Counter, int]]:
        """Pair each counter of online accuracy with its value in `metrics`."""
        return [
            (self.judged_clicks, metrics.case_count),
            (self.hits, metrics.hit_count if metrics.role == "shadow" else metrics.published_hit_count),
            (self.release_hits, metrics.hit_count),
            (self.popularity_cases, metrics.popularity_case_count),
            (self.popularity_hits, metrics.popularity_hit_count),
        ]

    def _add_counter(self, name: str, description: str, *labels: str) -> Counter:
        return Counter(f"nextpick_{name}", description, labels, registry=self.registry)

    def _add_gauge(self, name: str, description: str, *labels: str) -> Gauge:
        return Gauge(f"nextpick_{name}", description, labels, registry=self.registry)

    def _add_histogram(self, name: str, description: str, buckets: Sequence[float] = LATENCY_BUCKETS) -> BatchHistogram:
        self.registry.register(histogram := BatchHistogram(name, description, buckets))
        return histogram

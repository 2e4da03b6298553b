"""Keeps the last few minutes of the worker's metrics, so that the charts have data as soon as a page opens."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

import msgspec
import numpy as np

from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.utils.arrays import Ints

SAMPLE_INTERVAL_SECONDS = 2
RETENTION_SECONDS = 300
ACCURACY_COUNTER_NAMES = "judged_clicks", "hits", "release_hits", "popularity_cases", "popularity_hits"
COUNTER_NAMES = "answered", "recommendations", "fallbacks", "unknown_items", "dead_letters", *ACCURACY_COUNTER_NAMES


class SeriesIncrease(msgspec.Struct, gc=False):
    labels: dict[str, str]
    count: float


class MetricsSample(msgspec.Struct, gc=False):
    """Covers the `duration_seconds` before `timestamp`. The latency quantiles are None if there was no traffic."""

    timestamp: float
    duration_seconds: float
    p50_seconds: float | None
    p99_seconds: float | None
    increases: dict[str, list[SeriesIncrease]]  # by counter name, for the series that increased


class MetricsSampler:
    def __init__(self, metrics: WorkerMetrics) -> None:
        self._metrics = metrics
        self._counter_values: dict[str, dict[tuple[str, ...], float]] = {}  # by counter name and label values
        self._bucket_counts, self._sample_time = metrics.latency_seconds.get_bucket_counts(), time.monotonic()
        self.samples: deque[MetricsSample] = deque(maxlen=RETENTION_SECONDS // SAMPLE_INTERVAL_SECONDS)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(SAMPLE_INTERVAL_SECONDS)
            self.take_sample()

    def take_sample(self) -> None:
        histogram, now = self._metrics.latency_seconds, time.monotonic()
        bucket_counts = histogram.get_bucket_counts()
        new_counts = bucket_counts - self._bucket_counts
        p50, p99 = (_estimate_quantile(quantile, new_counts, histogram.upper_bounds) for quantile in (0.5, 0.99))
        increases = {name: self._collect_increases(name) for name in COUNTER_NAMES}
        self.samples.append(MetricsSample(time.time(), now - self._sample_time, p50, p99, increases))
        self._bucket_counts, self._sample_time = bucket_counts, now

    def _collect_increases(self, counter_name: str) -> list[SeriesIncrease]:
        previous_values, values, increases = self._counter_values.get(counter_name, {}), {}, []
        [family] = getattr(self._metrics, counter_name).collect()
        for series in family.samples:
            if series.name.endswith("_total"):
                values[key := tuple(series.labels.values())] = series.value
                if (count := series.value - previous_values.get(key, 0)) > 0:
                    increases.append(SeriesIncrease(series.labels, count))
        self._counter_values[counter_name] = values
        return increases


def _estimate_quantile(quantile: float, bucket_counts: Ints, upper_bounds: Sequence[float]) -> float | None:
    """Interpolate within a bucket, as Prometheus does. The result is at most the last of `upper_bounds`."""
    cumulative_counts = np.concatenate([[0], bucket_counts.cumsum()])
    total_count = cumulative_counts[-1]
    return float(np.interp(quantile * total_count, cumulative_counts[:-1], [0, *upper_bounds])) if total_count else None

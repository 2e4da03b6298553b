"""Measures what a release costs to train and to serve."""

import time
from collections.abc import Sequence
from statistics import median

import torch

from nextpick.config.settings import Settings
from nextpick.export.tracing import export_to_onnx
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.pipeline import build_pipeline
from nextpick.serving.serialization import serialize_lists

LATENCY_SAMPLE_SIZE, THROUGHPUT_BATCH_SIZE = 50, 250  # queries


def warm_up_exporter() -> None:
    """Run the first export of the process, whose extra seconds must not count towards any model's training time."""
    export_to_onnx("warm-up", torch.nn.Linear(1, 1).eval(), {"input": torch.zeros(2, 1)}, ["output"])


def measure_serving_costs(
    release: LoadedRelease, queries: Sequence[RecommendationQuery], settings: Settings
) -> dict[str, float]:
    """Time the lists that a worker would send for a sample of `queries`, each encoded with no cached state."""
    pipeline = build_pipeline(release, settings)
    sample = queries[:: max(1, len(queries) // THROUGHPUT_BATCH_SIZE)][:THROUGHPUT_BATCH_SIZE]

    def measure_seconds(batch: Sequence[RecommendationQuery]) -> float:
        start_time = time.perf_counter()
        serialize_lists(pipeline.recommend_batch(batch, settings.count))
        return time.perf_counter() - start_time

    latencies = [measure_seconds([query]) for query in sample[:: max(1, len(sample) // LATENCY_SAMPLE_SIZE)]]
    return {
        "serve_ms": round(1000 * median(latencies), 3),
        "answers_per_second": round(len(sample) / min(measure_seconds(sample) for _ in range(2))),
    }

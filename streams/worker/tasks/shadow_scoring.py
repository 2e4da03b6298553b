"""Scores shadow releases while the event loop has idle time."""

import asyncio
import time
from collections.abc import Collection

from nextpick.serving.feed_router import FeedRouter
from nextpick.streams.worker.metrics import WorkerMetrics

SCORING_INTERVAL_SECONDS = 0.1
MAX_CPU_UTILIZATION = 0.6  # fraction of a core above which the pending cases are dropped


async def score_shadow_releases(routers: Collection[FeedRouter], metrics: WorkerMetrics) -> None:
    while True:
        start_time, start_cpu_time = time.monotonic(), time.thread_time()
        await asyncio.sleep(SCORING_INTERVAL_SECONDS)
        cpu_utilization = (time.thread_time() - start_cpu_time) / (time.monotonic() - start_time)
        for router in routers:
            if router.shadow:
                metrics.shadow_dropped.inc(router.shadow.score_pending_cases(cpu_utilization < MAX_CPU_UTILIZATION))

"""Matches catalogue items that a release does not know to items that it does, a batch at a time."""

import asyncio
from collections.abc import Collection

from nextpick.serving.feed_router import FeedRouter

BUSY_INTERVAL_SECONDS, IDLE_INTERVAL_SECONDS = 0.01, 0.1  # with and without pending items


async def match_cold_start_items(routers: Collection[FeedRouter]) -> None:
    while True:
        cold_starts = [variant.pipeline.cold_start for router in routers for variant in router.variants]
        has_pending_items = [cold_start.match_pending_items() for cold_start in cold_starts if cold_start is not None]
        await asyncio.sleep(BUSY_INTERVAL_SECONDS if any(has_pending_items) else IDLE_INTERVAL_SECONDS)

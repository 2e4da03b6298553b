"""The dashboard's static files and status endpoints. With no page open, only the metrics sampler runs."""

import asyncio
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from aiohttp import web

from nextpick.config.settings import Settings
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.http.dashboard.business_report import read_report_summary
from nextpick.streams.http.dashboard.cached_endpoint import CachedEndpoint
from nextpick.streams.http.dashboard.dead_letters import DeadLetterReader
from nextpick.streams.http.dashboard.health import WorkerHealth
from nextpick.streams.http.dashboard.releases import RolloutSummarizer, read_rollout_summaries
from nextpick.streams.http.dashboard.sampler import RETENTION_SECONDS, MetricsSampler
from nextpick.streams.http.responses import ApiError, build_json_response
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.session_table import SessionTable

STATIC_DIRECTORY = Path(__file__).parent / "static"
CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"  # the browser then rejects every conversion of a string to markup
)
STATIC_HEADERS = {
    "Content-Security-Policy": CONTENT_SECURITY_POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@contextmanager
def open_dashboard_routes(
    settings: Settings,
    session_table: SessionTable,
    metrics: WorkerMetrics,
    store: ObjectStore,
    partition_counts: Mapping[str, int],
    health: WorkerHealth,
) -> Iterator[list[web.RouteDef]]:
    """Yield the routes, and sample `metrics` for the duration of the block."""
    static_files = {path.name: path for path in STATIC_DIRECTORY.iterdir() if path.suffix in CONTENT_TYPES}
    summarizers = {feed: RolloutSummarizer(store, feed) for feed in settings.get_served_feeds()}
    releases = CachedEndpoint(partial(read_rollout_summaries, summarizers))
    report = CachedEndpoint(partial(read_report_summary, store))
    dead_letters = CachedEndpoint(DeadLetterReader(settings, partition_counts).read_latest)
    sampler = MetricsSampler(metrics)

    async def get_static_file(request: web.Request) -> web.FileResponse:
        if not (path := static_files.get(request.match_info.get("name", "index.html"))):
            raise ApiError("The dashboard has no such file.", 404)
        content_type = f"{CONTENT_TYPES[path.suffix]}; charset=utf-8"
        return web.FileResponse(path, headers=STATIC_HEADERS | {"Content-Type": content_type})

    async def get_worker_status(request: web.Request) -> web.Response:
        status = {
            "timestamp": time.time(),
            "retention_seconds": RETENTION_SECONDS,
            "warnings": list(health.iter_warnings()),
            "lag": health.get_lag(),
            "owned_partition_count": len(session_table.owned_partitions),
            "partition_count": session_table.partition_count,
            "feeds": health.list_feeds(),
            "recommendation_count": settings.count,
            "samples": list(sampler.samples),
        }
        return build_json_response(status)

    sampling_task = asyncio.create_task(sampler.run())
    try:
        yield [
            web.get("/", get_static_file),
            web.get("/static/{name}", get_static_file),
            web.get("/dashboard/worker", get_worker_status),
            web.get("/dashboard/releases", releases.handle_get),
            web.get("/dashboard/report", report.handle_get),
            web.get("/dashboard/dead-letters", dead_letters.handle_get),
        ]
    finally:
        sampling_task.cancel()
        for endpoint in releases, report, dead_letters:
            endpoint.cancel_read()

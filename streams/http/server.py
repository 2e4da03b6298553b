"""Assembles the HTTP server: its handlers, its routes, and the middleware that admits requests."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AsyncExitStack, aclosing, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.serving.feed_router import FeedRouter
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.http.addresses import Address
from nextpick.streams.http.auth import authorize_request
from nextpick.streams.http.dashboard.health import WorkerHealth
from nextpick.streams.http.dashboard.inspector import SESSION_DETAILS_PATH, SessionInspector
from nextpick.streams.http.dashboard.routes import open_dashboard_routes
from nextpick.streams.http.events import EventHandler
from nextpick.streams.http.impressions import ImpressionHandler
from nextpick.streams.http.items import KAFKA_TIMEOUT_SECONDS, ItemHandler
from nextpick.streams.http.listener import KEEPALIVE_TIMEOUT_SECONDS, REQUEST_TIMEOUT_SECONDS, Listener
from nextpick.streams.http.openapi import build_openapi_document
from nextpick.streams.http.page_lookup import PAGES_PATH
from nextpick.streams.http.placements import PlacementHandler
from nextpick.streams.http.recommendations import RecommendationHandler
from nextpick.streams.http.responses import ApiError, build_json_response
from nextpick.streams.http.scheduling import limit_concurrency
from nextpick.streams.http.session_lookup import STATE_PATH, SessionLookup, open_lookup_client
from nextpick.streams.kafka.item_writer import ItemWriter
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.session_table import SessionTable

PROBE_PATHS = "/healthz", "/readyz"
MAX_BODY_BYTES = 1 << 20
MONITORING_REQUESTS_PER_TURN = 8  # for metrics, the dashboard and the OpenAPI document


@asynccontextmanager
async def serve_http(
    address: Address,
    *,
    settings: Settings,
    routers: Mapping[str, FeedRouter],
    session_table: SessionTable,
    placements: PlacementHandler,
    producer: BufferedProducer,
    metrics: WorkerMetrics,
    store: ObjectStore,
    partition_counts: Mapping[str, int],
    health: WorkerHealth,
    has_started: Callable[[], bool],
    get_owner_urls: Callable[[int], Iterable[str]],
) -> AsyncIterator[None]:
    """Serve on `address` for the duration of the block.

    `health.is_ready` is false during a rebalance. `has_started` stays true once the worker has been ready, so the API
    remains available during rebalances. `get_owner_urls` returns the URLs of the other workers that own a partition.
    """
    async with AsyncExitStack() as cleanup:
        client = await cleanup.enter_async_context(open_lookup_client(settings.http_token))
        lookup = SessionLookup(session_table, routers, metrics, client, health.is_ready, get_owner_urls)
        recommendations = RecommendationHandler(
            settings, routers, lookup, metrics, session_table.page_cache, placements
        )
        dashboard = open_dashboard_routes(settings, session_table, metrics, store, partition_counts, health)
        # It has its own producer, so that a rejected write fails one request and not the worker.
        item_writer = await cleanup.enter_async_context(aclosing(ItemWriter(settings, KAFKA_TIMEOUT_SECONDS)))
        listener = Listener()
        middleware = _build_admission_middleware(listener, settings.http_token, has_started)
        application = web.Application(middlewares=[middleware], client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            [
                web.get("/v1/recommendations", recommendations.handle_get),
                web.post("/v1/recommendations", recommendations.handle_post),
                web.post("/v1/rank", recommendations.handle_rank),
                web.post("/v1/events", EventHandler(settings, producer, partition_counts).handle_post),
                web.post("/v1/impressions", ImpressionHandler(settings, producer, partition_counts).handle_post),
                *ItemHandler(item_writer).get_routes(),
                web.get(STATE_PATH, lookup.handle_get),
                web.get(PAGES_PATH, recommendations.page_lookup.handle_get),
                *_build_monitoring_routes(metrics, health.is_ready),
                *cleanup.enter_context(dashboard),
                *SessionInspector(settings, routers, session_table, lookup, recommendations).get_routes(),
            ]
        )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        assert runner.server is not None
        host, port = address
        try:
            await cleanup.enter_async_context(listener.accept_connections(host, port, runner.server))
        except OSError as error:
            raise NextpickError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
        yield


def _build_monitoring_routes(metrics: WorkerMetrics, is_ready: Callable[[], bool]) -> list[web.RouteDef]:
    async def get_health(request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def get_readiness(request: web.Request) -> web.Response:
        return web.Response(text="ready\n") if is_ready() else web.Response(text="recovering\n", status=503)

    async def get_metrics(request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(metrics.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def get_openapi_document(request: web.Request) -> web.Response:
        return build_json_response(build_openapi_document())

    return [
        web.get("/healthz", get_health),
        web.get("/readyz", get_readiness),
        web.get("/metrics", get_metrics),
        web.get("/openapi.json", get_openapi_document),
    ]


def _build_admission_middleware(listener: Listener, token: str, has_started: Callable[[], bool]) -> Middleware:
    """Return middleware that authorizes each request, applies the load limits, and converts errors to JSON."""
    monitoring_semaphore = asyncio.Semaphore(MONITORING_REQUESTS_PER_TURN)

    @web.middleware
    async def admit_request(request: web.Request, handler: Handler) -> web.StreamResponse:
        transport, is_probe = request.transport, request.path in PROBE_PATHS
        try:
            if not is_probe:
                authorize_request(request, token)
            if request.path.startswith(("/v1/", SESSION_DETAILS_PATH)) and not has_started():
                raise ApiError("The worker is still reading the catalogue and its sessions.", 503)
            if request.body_exists and not is_probe:
                # The connection stays evictable while it uploads, so that slow clients cannot fill the active limit.
                listener.mark_idle(transport, KEEPALIVE_TIMEOUT_SECONDS)
                await _buffer_body(request)
            with listener.mark_active(transport, is_probe):
                if not (is_probe or request.path.startswith(("/v1/", STATE_PATH))):
                    async with limit_concurrency(monitoring_semaphore, "monitoring requests"):
                        await asyncio.sleep(0)  # Holding the semaphore for one turn limits the starts in each turn.
                return await handler(request)
        except web.HTTPClientError as error:
            return build_json_response({"error": error.text}, error.status)
        except ApiError as error:
            return error.to_response()
        finally:
            listener.mark_idle(transport, KEEPALIVE_TIMEOUT_SECONDS)

    return admit_request


async def _buffer_body(request: web.Request) -> None:
    """Read the body, which aiohttp caches for the handler."""
    try:
        await asyncio.wait_for(request.read(), REQUEST_TIMEOUT_SECONDS)
    except TimeoutError:
        raise ApiError(f"The request body did not arrive within {REQUEST_TIMEOUT_SECONDS} s.", 408) from None
    except ConnectionError:  # aiohttp would log a traceback for each disconnected client.
        raise ApiError("The connection closed before the request body arrived.") from None

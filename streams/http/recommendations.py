"""/v1/recommendations and /v1/rank. Concurrent requests are scored in one batch, with no linger time."""

import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import msgspec
from aiohttp import web

from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from nextpick.records.events import make_session_key
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.home_page import fill_empty_session
from nextpick.serving.paging import PageCache, compute_list_key
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.request_handling import (
    EMPTY_SESSION,
    ResolvedRequest,
    answer_requests,
    needs_profile,
    resolve_request,
)
from nextpick.serving.requests import RankRequest, RecommendationRequest, RecommendationResponse, normalize_id
from nextpick.sessions.store import get_profile_key
from nextpick.streams.http.page_lookup import PageLookup
from nextpick.streams.http.placements import PlacementHandler
from nextpick.streams.http.responses import ApiError, build_json_response
from nextpick.streams.http.scheduling import BatchQueue, ParseQueue
from nextpick.streams.http.session_lookup import SessionLookup
from nextpick.streams.worker.metrics import WorkerMetrics

MAX_PENDING_REQUESTS = 1000
MAX_PENDING_CUSTOM, MAX_PENDING_EXPLAIN, MAX_PENDING_RANK = (
    400,
    128,
    256,
)  # their sum leaves capacity for standard requests
MAX_STANDARD_COUNT = 100  # a request with more items up to its page's end, or with `rules`, is a custom request
STANDARD_BUDGET_SECONDS = 0.05  # in each loop turn
# One explanation can exceed a turn's budget several times over, and a probe or a Kafka fetch needs several turns.
EXPLAIN_DUTY_CYCLE = 1 / 3
# The first batch of a group runs before its cost is known, so these limit the total length of its lists.
INITIAL_STANDARD_ITEM_COUNT, INITIAL_CUSTOM_ITEM_COUNT = 1280, 160
INITIAL_RANK_BATCH_SIZE = 4
MAX_ERROR_LENGTH = 300
OWNER_UNAVAILABLE_REASON = "the worker that owns this session is unavailable"

_LIST_PARAMETERS = {"items", "exclude_items"}
_PARSE_ERRORS = msgspec.DecodeError, ValueError, RecursionError


class _BatchKey(NamedTuple):
    pipeline: RecommendationPipeline
    item_count: int
    rules_json: bytes
    request_type: type[RecommendationRequest]
    page_cache: PageCache


_RequestQueue = BatchQueue[_BatchKey, ResolvedRequest, RecommendationResponse]


class RecommendationHandler:
    def __init__(
        self,
        settings: Settings,
        routers: Mapping[str, FeedRouter],
        lookup: SessionLookup,
        metrics: WorkerMetrics,
        page_cache: PageCache | None = None,
        placements: PlacementHandler | None = None,
    ) -> None:
        self._settings, self._routers, self._lookup, self._metrics = settings, routers, lookup, metrics
        self._standard_queue = BatchQueue("requests", _answer_batch, MAX_PENDING_REQUESTS, STANDARD_BUDGET_SECONDS)
        self._custom_queue = BatchQueue("requests with rules or a large count", _answer_batch, MAX_PENDING_CUSTOM)
        self._explain_queue = BatchQueue(
            "explain requests", _answer_batch, MAX_PENDING_EXPLAIN, max_duty_cycle=EXPLAIN_DUTY_CYCLE
        )
        self._rank_queue = BatchQueue("rank requests", _answer_batch, MAX_PENDING_RANK)
        self.page_lookup = PageLookup(lookup, PageCache() if page_cache is None else page_cache)
        self._placements, self._parse_queue = placements, ParseQueue()
        self._pending_count = 0

    async def handle_get(self, http_request: web.Request) -> web.Response:
        request = await self._parse_queue.run_parser(partial(parse_query, http_request), len(http_request.raw_path))
        return build_json_response(await self.answer_request(request))

    async def handle_post(
        self, http_request: web.Request, request_type: type[RecommendationRequest] = RecommendationRequest
    ) -> web.Response:
        body = await http_request.read()
        request = await self._parse_queue.run_parser(partial(_parse_body, body, request_type), len(body))
        return build_json_response(await self.answer_request(request))

    async def handle_rank(self, http_request: web.Request) -> web.Response:
        return await self.handle_post(http_request, RankRequest)

    async def answer_request(self, request: RecommendationRequest) -> RecommendationResponse:
        if request.placement and self._placements:
            return await self._placements.answer_request(request.placement, request, self._answer_from_feed)
        return await self._answer_from_feed(request)

    async def _answer_from_feed(self, request: RecommendationRequest) -> RecommendationResponse:
        if request.feed not in self._routers:
            raise ApiError(f"There is no feed {request.feed[:50]!r}. The worker has: {', '.join(self._routers)}.", 404)
        if self._pending_count >= MAX_PENDING_REQUESTS:
            raise ApiError(f"The worker already has {MAX_PENDING_REQUESTS} requests pending. Retry later.", 429)
        start_time = time.perf_counter()
        self._pending_count += 1
        try:
            return await self._resolve_and_submit(request)
        finally:
            self._pending_count -= 1
            self._metrics.http_seconds.observe((time.perf_counter() - start_time,))

    async def _resolve_and_submit(self, request: RecommendationRequest) -> RecommendationResponse:
        router, user_id = self._routers[request.feed], normalize_id(request.user_id)
        is_based_on_user = router.feed.based_on == "user"
        timeout, count = self._settings.session_timeout, request.count or self._settings.count
        session = await self._lookup.fetch_snapshot(get_session_key(request))
        resolve = partial(
            resolve_request, request, timeout, session or EMPTY_SESSION, is_based_on_user=is_based_on_user
        )
        resolved, is_owner_unavailable = resolve(), session is None
        if needs_profile(router.feed.based_on, resolved.query):
            profile = await self._lookup.fetch_snapshot(get_profile_key(resolved.query.user_id))
            resolved, is_owner_unavailable = resolve(profile or EMPTY_SESSION), session is None or profile is None
        resolved.query.withheld_item_ids = self._lookup.find_withheld_items(
            user_id or (session.user_id if session else None)
        )
        pipeline = router.get_pipeline(resolved.canary_assignment)
        try:
            pipeline.catalogue.validate_rules(request.rules)
        except UsageError as error:
            raise ApiError(str(error)) from None
        if request.offset:
            query = fill_empty_session(pipeline, resolved.query)
            await self.page_lookup.merge_remote_lists(compute_list_key(request, query))
        key = _BatchKey(pipeline, count, msgspec.json.encode(request.rules), type(request), self.page_lookup.cache)
        queue, initial_batch_size = self._select_queue(request, count)
        response = await queue.submit_job(key, resolved, initial_batch_size)
        if is_owner_unavailable:
            response.fallback = OWNER_UNAVAILABLE_REASON
        return response

    def _select_queue(self, request: RecommendationRequest, count: int) -> tuple[_RequestQueue, int]:
        """Return the queue for the cost class of `request`, and the size of its first batch."""
        if request.explain:
            return self._explain_queue, 1
        if isinstance(request, RankRequest):
            return self._rank_queue, INITIAL_RANK_BATCH_SIZE
        count += (request.offset or 0) + len(request.exclude_items)
        if request.rules or count > max(MAX_STANDARD_COUNT, self._settings.count):
            return self._custom_queue, max(1, INITIAL_CUSTOM_ITEM_COUNT // count)
        return self._standard_queue, max(1, INITIAL_STANDARD_ITEM_COUNT // count)


def get_session_key(request: RecommendationRequest) -> str | None:
    session_id, user_id = normalize_id(request.session_id), normalize_id(request.user_id)
    return make_session_key(session_id, user_id) if session_id or user_id else None


def parse_query(http_request: web.Request) -> RecommendationRequest:
    """Parse the query string, in which `items` and `exclude_items` may repeat and `rules` is JSON.

    An empty parameter is ignored, and so is a cache-buster such as `_=1`.
    """
    query = http_request.query
    fields: dict[str, Any] = {name: value for name, value in query.items() if value and name[:1] != "_"}
    try:
        for name in query.keys() & _LIST_PARAMETERS:
            fields[name] = list(filter(None, query.getall(name)))
        if "rules" in fields:
            fields["rules"] = msgspec.json.decode(fields["rules"], type=Rules)
        return msgspec.convert(fields, RecommendationRequest, strict=False)
    except _PARSE_ERRORS as error:
        raise ApiError(str(error)[:MAX_ERROR_LENGTH]) from None


def _parse_body(body: bytes, request_type: type[RecommendationRequest]) -> RecommendationRequest:
    try:
        return msgspec.json.decode(body, type=request_type)
    except _PARSE_ERRORS as error:
        raise ApiError(str(error)[:MAX_ERROR_LENGTH]) from None


def _answer_batch(key: _BatchKey, batch: list[ResolvedRequest]) -> list[RecommendationResponse]:
    return answer_requests(key.pipeline, batch, key.item_count, key.page_cache)

"""The endpoints of the session inspector: recent sessions, one session's details, and item search."""

import asyncio
from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Settings
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.request_handling import SessionSnapshot, resolve_request
from nextpick.serving.requests import normalize_id
from nextpick.sessions.session import Interaction
from nextpick.sessions.store import get_profile_key, parse_user_id
from nextpick.streams.http.dashboard.item_search import find_matching_items
from nextpick.streams.http.recommendations import RecommendationHandler, get_session_key, parse_query
from nextpick.streams.http.responses import ApiError, build_json_response
from nextpick.streams.http.scheduling import limit_concurrency
from nextpick.streams.http.session_lookup import SessionLookup
from nextpick.streams.worker.session_table import SessionTable

SESSION_DETAILS_PATH = "/dashboard/visitor"
MAX_RECENT_SESSIONS = 8
MAX_LISTED_MATCHES, MAX_COUNTED_MATCHES = 50, 1000
MAX_CONCURRENT_SEARCHES = 2
MAX_TITLE_LENGTH = 500
DISPLAYED_ATTRIBUTES = "brand", "categories", "price", "available"


class SessionInspector:
    def __init__(
        self,
        settings: Settings,
        routers: Mapping[str, FeedRouter],
        session_table: SessionTable,
        lookup: SessionLookup,
        recommendations: RecommendationHandler,
    ) -> None:
        self._settings, self._routers, self._session_table = settings, routers, session_table
        self._lookup, self._recommendations = lookup, recommendations
        self._search_semaphore = asyncio.Semaphore(MAX_CONCURRENT_SEARCHES)

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/dashboard/sessions", self._list_recent_sessions),
            web.get("/dashboard/items", self._search_items),
            web.get(SESSION_DETAILS_PATH, self._get_session_details),
        ]

    async def _list_recent_sessions(self, http_request: web.Request) -> web.Response:
        """List the most recent sessions of this worker's partitions."""
        sessions = [
            {
                "identity": {"user_id": user_id} if (user_id := parse_user_id(key)) else {"session_id": key},
                "length": session.length,
                "last_interaction": self._describe_interaction(interaction),
            }
            for key, session in self._session_table.list_recent_sessions(MAX_RECENT_SESSIONS)
            for interaction in session.get_interactions()[-1:]
        ]
        return build_json_response(sessions)

    async def _get_session_details(self, http_request: web.Request) -> web.Response:
        """Describe the session, the profile and the recommendations, for the parameters of /v1/recommendations."""
        request = parse_query(http_request)
        session = await self._fetch_snapshot(get_session_key(request))
        user_id = normalize_id(request.user_id) or session.user_id
        profile = await self._fetch_snapshot(user_id and get_profile_key(user_id))
        response = await self._recommendations.answer_request(replace(request, user_id=user_id, explain=True))
        query = resolve_request(request, self._settings.session_timeout, SessionSnapshot(session.interactions)).query
        interactions, profile_interactions = query.session, profile.interactions
        if not request.session_id:
            interactions, profile_interactions = _merge_user_interactions(profile_interactions, interactions), ()
        details = {
            "is_known": bool(interactions) or self._is_training_user(user_id, request.feed),
            "response": response,
            "recommendations": [self._describe_item(item_id, request.feed) for item_id in response.items],
            "interactions": [self._describe_interaction(each, request.feed) for each in interactions],
            "is_pending": bool(query.basket),  # the event that the request names has not reached the session yet
            "profile": [self._describe_interaction(each, request.feed) for each in profile_interactions],
        }
        return build_json_response(details)

    async def _fetch_snapshot(self, key: str | None) -> SessionSnapshot:
        """Fail if the owner of `key` is unavailable, since an empty session would read as an unknown id."""
        if (snapshot := await self._lookup.fetch_snapshot(key)) is None:
            raise ApiError("The worker that owns this id is unavailable.", 503)
        return snapshot

    def _is_training_user(self, user_id: str | None, feed: str) -> bool:
        release = self._routers[feed].get_pipeline().release
        return bool(release and release.user_histories.get_user_index(user_id))

    async def _search_items(self, http_request: web.Request) -> web.Response:
        pipeline, query = self._routers[DEFAULT_FEED].get_pipeline(), http_request.query.get("q", "")
        async with limit_concurrency(self._search_semaphore, "searches"):
            item_ids = await find_matching_items(
                pipeline, query, MAX_COUNTED_MATCHES + 1, is_aborted=lambda: not http_request.transport
            )
        results = {
            "items": list(map(self._describe_item, item_ids[:MAX_LISTED_MATCHES])),
            "match_count": min(len(item_ids), MAX_COUNTED_MATCHES),
            "has_uncounted_matches": len(item_ids) > MAX_COUNTED_MATCHES,
        }
        return build_json_response(results)

    def _describe_item(self, item_id: str, feed: str = DEFAULT_FEED) -> dict[str, Any]:
        catalogue = self._routers[feed].get_pipeline().catalogue
        metadata = catalogue.get_metadata(item_id)
        attributes = {name: metadata[name] for name in DISPLAYED_ATTRIBUTES if name in metadata}
        return {"item_id": item_id, "title": catalogue.get_title(item_id)[:MAX_TITLE_LENGTH]} | attributes

    def _describe_interaction(self, interaction: Interaction, feed: str = DEFAULT_FEED) -> dict[str, Any]:
        return self._describe_item(interaction.item_id, feed) | {"event_type": interaction.event_type}


def _merge_user_interactions(profile: Sequence[Interaction], session: Sequence[Interaction]) -> list[Interaction]:
    """Return the `profile`, and then the events of the user's own `session` that have not reached it yet."""
    last_timestamp = profile[-1].timestamp if profile else -inf
    return [*profile, *(each for each in session if each.timestamp > last_timestamp)]

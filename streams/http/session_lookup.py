"""Looks up a session or a profile on the worker that owns its partition."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.serving.feed_router import FeedRouter
from nextpick.serving.request_handling import EMPTY_SESSION, SessionSnapshot
from nextpick.sessions.store import parse_user_id
from nextpick.streams.http.addresses import NO_URL
from nextpick.streams.http.responses import ApiError
from nextpick.streams.kafka.topics import compute_partition
from nextpick.streams.worker.local_state.database import InvalidStateError
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.session_table import SessionTable

STATE_PATH = "/internal/state"
LOOKUP_TIMEOUT_SECONDS = 0.5

_decode_snapshot = msgspec.msgpack.Decoder(SessionSnapshot).decode


def open_lookup_client(token: str) -> aiohttp.ClientSession:
    timeout = aiohttp.ClientTimeout(LOOKUP_TIMEOUT_SECONDS)
    return aiohttp.ClientSession(timeout=timeout, headers={"Authorization": f"Bearer {token}"})


@dataclass(frozen=True)
class SessionLookup:
    """Both sides of STATE_PATH. `get_owner_urls` returns the URLs of the other workers that own a partition."""

    session_table: SessionTable
    routers: Mapping[str, FeedRouter]
    metrics: WorkerMetrics
    client: aiohttp.ClientSession
    is_ready: Callable[[], bool]
    get_owner_urls: Callable[[int], Iterable[str]]

    async def fetch_snapshot(self, key: str | None) -> SessionSnapshot | None:
        """Return EMPTY_SESSION if `key` is absent, unknown or timed out, and None if its owner is unavailable."""
        if not key:
            return EMPTY_SESSION
        partition = self._get_partition(key)
        if (snapshot := self._take_local_snapshot(key, partition)) is not None:
            return snapshot
        for url in self.get_owner_urls(partition):
            if url != NO_URL:
                with suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
                    async with self.client.get(url + STATE_PATH, params={"key": key}, allow_redirects=False) as reply:
                        if reply.status == 200:
                            return _decode_snapshot(await reply.read())
        self.metrics.owner_failures.inc()
        return None

    def find_withheld_items(self, user_id: str | None) -> tuple[str, ...]:
        """Return the ids of the items that are withheld from `user_id` now. Every worker has them for all users."""
        return self.session_table.withheld_items.find_item_ids(user_id, time.time()) if user_id else ()

    async def handle_get(self, request: web.Request) -> web.Response:
        key = request.query.get("key", "")
        partition = self._get_partition(key)
        if (snapshot := self._take_local_snapshot(key, partition)) is None:
            raise ApiError(f"This worker is not serving partition {partition}.", 409)
        return web.Response(body=msgspec.msgpack.encode(snapshot))

    def _get_partition(self, key: str) -> int:
        return compute_partition(parse_user_id(key) or key, self.session_table.partition_count)

    def _take_local_snapshot(self, key: str, partition: int) -> SessionSnapshot | None:
        """Return None unless this worker is serving `partition`."""
        if not self.is_ready() or partition not in self.session_table.owned_partitions:
            return None
        try:
            session = self.session_table.get_active_session(partition, key)
        except InvalidStateError:  # the partition is about to be recovered
            return None
        if session is None:
            return EMPTY_SESSION
        assignments = {feed: router.get_feed_state(session).canary_assignment for feed, router in self.routers.items()}
        hidden_states = (variant.take_snapshot(session, session) for variant in self.routers[DEFAULT_FEED].variants)
        hidden_state = next(filter(None, hidden_states), None)
        return SessionSnapshot(
            session.get_interactions(), session.length, session.user_id, assignments, hidden_state, session.archive
        )

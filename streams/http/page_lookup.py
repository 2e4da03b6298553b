"""Finds a paged list on the other workers, since a load balancer may send each page to a different one."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
import msgspec
from aiohttp import web

from nextpick.serving.paging import PageCache, PagedList
from nextpick.streams.http.addresses import NO_URL
from nextpick.streams.http.responses import ApiError
from nextpick.streams.http.session_lookup import STATE_PATH, SessionLookup

PAGES_PATH = f"{STATE_PATH}/pages"

_decode_list = msgspec.msgpack.Decoder(PagedList | None).decode


@dataclass(frozen=True)
class PageLookup:
    """Both sides of PAGES_PATH."""

    sessions: SessionLookup
    cache: PageCache

    async def merge_remote_lists(self, key: bytes) -> None:
        """Merge each other worker's list for `key` into the local cache. An unavailable worker is skipped."""
        partitions = range(self.sessions.session_table.partition_count)
        urls = {url for partition in partitions for url in self.sessions.get_owner_urls(partition)} - {NO_URL}
        lists = filter(None, await asyncio.gather(*(self._fetch_list(url, key) for url in urls)))
        if newest := max(lists, key=lambda paged: (paged.first_page_time, paged.access_time), default=None):
            self.cache.merge_list(key, newest)

    async def handle_get(self, request: web.Request) -> web.Response:
        try:
            key = bytes.fromhex(request.query.get("key", ""))
        except ValueError:
            raise ApiError("key is not hexadecimal.") from None
        return web.Response(body=msgspec.msgpack.encode(self.cache.get_list(key)))

    async def _fetch_list(self, url: str, key: bytes) -> PagedList | None:
        with suppress(aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            request = self.sessions.client.get(url + PAGES_PATH, params={"key": key.hex()}, allow_redirects=False)
            async with request as reply:
                if reply.status == 200:
                    return _decode_list(await reply.read())
        return None

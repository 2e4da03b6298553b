"""The server side of the demo's shop: it requests each page's list from the worker, as a real shop would."""

import asyncio
import random
import time
from collections import deque
from contextlib import suppress
from itertools import count
from math import inf
from typing import Any

import aiohttp
import msgspec

from nextpick.demo.shoppers import Carousel, Shopper
from nextpick.demo.simulator import ShopSimulator
from nextpick.errors import NextpickError
from nextpick.serving.requests import RecommendationResponse

CART_FEED = "bought_together"
# The control is external, so that it can show the live trending items. A trained `popular` feed would go stale.
SHOP_CONFIG = f"""\
[feeds.{CART_FEED}]

[experiments.product_page]
placement = "product"
unit = "session"
variants.popularity = {{ percent = 50, external = true }}
variants.nextpick = {{ percent = 50, feed = "next" }}
"""
CAROUSEL_LENGTH = 6
CONCURRENT_SHOPPER_COUNT, PAGE_VIEW_SECONDS = 16, 0.15
TRENDING_CACHE_SECONDS = 1
OVERLOAD_STATUSES = 429, 503


class WorkerOverloadedError(NextpickError):
    """The worker returned one of OVERLOAD_STATUSES."""


class HttpStorefront:
    """It appends the shoppers' events to `outbox`, from which the caller sends them to Kafka."""

    def __init__(self, client: aiohttp.ClientSession, outbox: deque[dict[str, Any]]) -> None:
        self._client, self._outbox = client, outbox
        self._trending_ids: list[str] = []
        self._trending_time = -inf

    async def load_product_page(self, session_id: str, item_id: str) -> Carousel:
        response = await self._request_list(placement="product", session_id=session_id, item_id=item_id)
        item_ids = response.items or [each for each in await self._get_trending_ids() if each != item_id]
        await asyncio.sleep(PAGE_VIEW_SECONDS)
        return Carousel(response.id, item_ids[:CAROUSEL_LENGTH])

    async def load_cart_page(self, session_id: str, item_ids: list[str]) -> Carousel:
        response = await self._request_list(placement="cart", feed=CART_FEED, session_id=session_id, items=item_ids)
        await asyncio.sleep(PAGE_VIEW_SECONDS)
        return Carousel(response.id, response.items)

    def send_event(self, event: dict[str, Any]) -> None:
        self._outbox.append(event)

    async def _get_trending_ids(self) -> list[str]:
        if time.monotonic() - self._trending_time > TRENDING_CACHE_SECONDS:
            self._trending_ids = (await self._request_list(count=CAROUSEL_LENGTH + 1)).items
            self._trending_time = time.monotonic()
        return self._trending_ids

    async def _request_list(self, **parameters: object) -> RecommendationResponse:
        try:
            async with self._client.post("/v1/recommendations", json={"count": CAROUSEL_LENGTH} | parameters) as reply:
                status, body = reply.status, await reply.read()
        except aiohttp.ClientError as error:
            raise NextpickError(f"A request to the worker failed: {error!r}") from None
        if status != 200:
            error_type = WorkerOverloadedError if status in OVERLOAD_STATUSES else NextpickError
            raise error_type(f"The worker returned {status}: {body.decode()}")
        return msgspec.json.decode(body, type=RecommendationResponse)


async def run_shoppers(worker_url: str, simulator: ShopSimulator, outbox: deque[dict[str, Any]], seed: int) -> None:
    """Keep CONCURRENT_SHOPPER_COUNT shoppers in the shop until cancelled."""
    session_ids = (f"shopper-{number}" for number in count(1))

    async def run_sessions(storefront: HttpStorefront) -> None:
        for session_id in session_ids:
            with suppress(WorkerOverloadedError):  # The shopper abandons the session.
                await Shopper(session_id, simulator, storefront, random.Random(f"{seed}-{session_id}")).visit_shop()
            await asyncio.sleep(PAGE_VIEW_SECONDS)

    async with aiohttp.ClientSession(worker_url) as client:
        storefront = HttpStorefront(client, outbox)
        await asyncio.gather(*(run_sessions(storefront) for _ in range(CONCURRENT_SHOPPER_COUNT)))

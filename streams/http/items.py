"""/v1/items, which reads, merges into and withdraws the records of the items topic."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Annotated, Any

import msgspec
from aiohttp import web
from aiokafka.errors import KafkaError

from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent, make_record_parser
from nextpick.records.item_updates import DEFAULT_MAX_REMOVED_PERCENT, TOMBSTONE, ItemUpdates, RemovalLimitError
from nextpick.records.metadata import parse_metadata_record
from nextpick.streams.http.responses import ApiError, build_json_response
from nextpick.streams.http.scheduling import ParseQueue, limit_concurrency
from nextpick.streams.kafka.item_writer import ItemWriter

MAX_ITEMS_PER_REQUEST = 1000
KAFKA_TIMEOUT_SECONDS = 10
_ITEM_PATH = "/v1/items/{item_id:(?s:.+)}"  # an id may contain slashes, percent-encoded or not

_parse_object = make_record_parser("json", dict[str, Any])


class BulkOptions(msgspec.Struct, forbid_unknown_fields=True):
    """The query parameters of POST /v1/items."""

    replace: bool = False
    snapshot: bool = False
    max_removed: Annotated[float, msgspec.Meta(ge=0, le=100)] = DEFAULT_MAX_REMOVED_PERCENT


class ItemHandler:
    """It reads the topic through `writer`, because the worker's catalogue lags behind it and omits fields."""

    def __init__(self, writer: ItemWriter) -> None:
        self._writer, self._parse_queue, self._semaphore = writer, ParseQueue(), asyncio.Semaphore()

    def get_routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/items", self.handle_post),
            web.get(_ITEM_PATH, self.handle_get),
            web.patch(_ITEM_PATH, self.handle_patch),
            web.delete(_ITEM_PATH, self.handle_delete),
        ]

    async def handle_get(self, request: web.Request) -> web.Response:
        item_id = request.match_info["item_id"]
        async with self._acquire_writer() as writer:
            value = await writer.read_value(item_id)
        if not value:
            raise ApiError("The item is withdrawn." if value == TOMBSTONE else "The catalogue has no such item.", 404)
        try:
            return build_json_response(parse_metadata_record(item_id.encode(), value, "item").metadata)
        except BadEvent as error:
            raise ApiError(f"The stored record is invalid, so the item is unavailable: {error}", 409) from None

    async def handle_patch(self, request: web.Request) -> web.Response:
        body = await request.read()
        return await self._apply_updates(partial(_parse_patch, request.match_info["item_id"], body), len(body))

    async def handle_delete(self, request: web.Request) -> web.Response:
        return await self._apply_updates(partial(_build_withdrawal, request.match_info["item_id"]), 0)

    async def handle_post(self, request: web.Request) -> web.Response:
        """Apply an array of items. If any is invalid, none is written."""
        body = await request.read()
        return await self._apply_updates(partial(_parse_items, dict(request.query), body), len(body))

    async def _apply_updates(self, parse_updates: Callable[[], ItemUpdates], byte_count: int) -> web.Response:
        try:
            updates = await self._parse_queue.run_parser(parse_updates, byte_count)
        except (BadEvent, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise ApiError(f"Nothing was written: {error}") from None
        async with self._acquire_writer() as writer:
            return build_json_response(await writer.apply_updates(updates))

    @asynccontextmanager
    async def _acquire_writer(self) -> AsyncIterator[ItemWriter]:
        async with limit_concurrency(self._semaphore, "item requests"):
            try:
                yield self._writer
            except RemovalLimitError as error:
                raise ApiError(f"{error} If the snapshot is complete, raise max_removed.", 409) from None
            except (NextpickError, KafkaError) as error:
                raise ApiError(str(error), 503) from None


def _parse_patch(item_id: str, body: bytes) -> ItemUpdates:
    fields, updates = _parse_object(body), ItemUpdates()
    if str(fields.get("item_id", item_id)) != item_id:
        raise BadEvent("the item_id of the body differs from that of the path")
    updates.add_item(fields | {"item_id": item_id})
    return updates


def _build_withdrawal(item_id: str) -> ItemUpdates:
    updates = ItemUpdates()
    updates.add_withdrawal(item_id)
    return updates


def _parse_items(query: dict[str, str], body: bytes) -> ItemUpdates:
    updates = ItemUpdates(**msgspec.structs.asdict(msgspec.convert(query, BulkOptions, strict=False)))
    values = msgspec.json.decode(body, type=list[msgspec.Raw])
    if len(values) > MAX_ITEMS_PER_REQUEST:
        raise ApiError(f"The request has {len(values)} items; the limit is {MAX_ITEMS_PER_REQUEST}.", 413)
    for position, value in enumerate(values, 1):
        try:
            updates.add_item(_parse_object(bytes(value)))
        except BadEvent as error:
            raise BadEvent(f"item {position} is invalid: {error}") from None
    return updates

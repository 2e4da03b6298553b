"""The Python client, which sends events, items and users and reads recommendations, blocking or with asyncio."""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing
from functools import partial
from itertools import chain
from threading import Thread
from typing import Any, Self

import msgspec

from nextpick.config.feeds import DEFAULT_FEED
from nextpick.config.settings import Duration, load_settings
from nextpick.errors import NextpickError, UsageError
from nextpick.records.codecs import EventEncoder
from nextpick.records.events import EVENT_FIELDS, BadEvent, KeyedRecord, Recommendation
from nextpick.records.impressions import encode_reported_impression
from nextpick.records.item_updates import DEFAULT_MAX_REMOVED_PERCENT, ItemChanges, ItemUpdates, RemovalLimitError
from nextpick.records.metadata import encode_metadata, validate_metadata
from nextpick.serving.requests import RankRequest, RecommendationRequest, RecommendationResponse
from nextpick.streams.http.api_client import ApiClient
from nextpick.streams.kafka.connections import BrokerUnavailableError, open_admin, open_producer
from nextpick.streams.kafka.consumers import open_recommendations
from nextpick.streams.kafka.item_writer import ItemWriter
from nextpick.streams.kafka.topics import Topics, ensure_partitions

__all__ = [
    "AsyncClient",
    "BadEvent",
    "Client",
    "ItemChanges",
    "NextpickError",
    "Recommendation",
    "RecommendationResponse",
    "RemovalLimitError",
]

DEDUPLICATION_WINDOW_SIZE = 100_000  # recommendation ids

Fields = Mapping[str, Any]


class AsyncClient:
    """An async context manager. Keyword arguments are settings, and override NEXTPICK_* variables and nextpick.toml.

    A call validates all its records before it sends any. It returns when Kafka has acknowledged them, or raises
    `NextpickError` after `timeout` seconds. `url` is the HTTP address of the workers, for `recommend` and `rank`.
    """

    def __init__(self, *, timeout: float = 30, url: str = "", **settings: Any) -> None:
        self._settings, self._timeout = load_settings(settings), timeout
        if "broker_timeout" not in settings:  # An application has its own retry policy, so the default is to fail fast.
            self._settings = msgspec.structs.replace(self._settings, broker_timeout=Duration(0))
        self._topics, self._encoder = Topics.from_settings(self._settings), EventEncoder(self._settings)
        self._exit_stack, self._setup_lock = AsyncExitStack(), asyncio.Lock()
        self._is_open = False
        self._url = url
        self._api_client: ApiClient | None = None
        self._producer: Any = None
        self._item_writer: ItemWriter | None = None
        self._existing_topics: set[str] = set()
        self._readers: set[Any] = set()

    async def __aenter__(self) -> Self:
        if self._url:  # A caller that only makes requests needs no access to Kafka.
            self._api_client = ApiClient(self._url, self._settings.http_token, self._timeout)
            self._exit_stack.push_async_callback(self._api_client.aclose)
        else:
            # This only checks the connection. The producer is created on first use: a read-only user cannot open one.
            async with open_admin(self._settings):
                pass
        self._is_open = True
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        self._is_open, self._producer, self._item_writer = False, None, None
        for reader in list(self._readers):
            if not reader.ag_running:  # A running reader checks `_is_open` after its fetch, and then returns.
                await reader.aclose()
        await self._exit_stack.aclose()

    async def send(self, *events: Fields) -> None:
        """Send `events`, each a mapping from field name to value."""
        records = await self._encoder.run_encoding(partial(_encode_records, events, self._encode_event, "event"))
        await self._produce_records(self._topics.events, records)

    async def send_impressions(self, *impressions: Fields) -> None:
        """Report lists from `picks` that were displayed. Each needs a `recommendation_id` and a `placement`."""
        records = _encode_records(impressions, _encode_impression, "impression")
        await self._produce_records(self._topics.impressions, records)

    async def send_items(
        self,
        *items: Fields,
        replace: bool = False,
        snapshot: bool = False,
        max_removed: float = DEFAULT_MAX_REMOVED_PERCENT,
    ) -> ItemChanges:
        """Merge the fields of `items` into the stored records, or `replace` those records. None clears a field.

        A `snapshot` also withdraws all other items, or raises `RemovalLimitError` if they exceed `max_removed` percent.
        """
        updates = ItemUpdates(replace=replace, snapshot=snapshot, max_removed=max_removed)
        _encode_records(items, lambda fields: updates.add_item(_require_mapping(fields)), "item")
        return await self._apply_item_updates(updates)

    async def withdraw_items(self, *item_ids: str | int) -> ItemChanges:
        """Exclude `item_ids` from all recommendations, until they are replaced, in a snapshot, or sent as available."""
        updates = ItemUpdates()
        _encode_records(item_ids, updates.add_withdrawal, "item")
        return await self._apply_item_updates(updates)

    async def send_users(self, *users: Fields) -> None:
        """Send the metadata of `users`. Each replaces all earlier metadata of its `user_id`."""
        await self._produce_records(self._topics.users, _encode_records(users, _encode_user, "user"))

    async def recommend(self, **parameters: Any) -> RecommendationResponse:
        """Request a list from a worker. `parameters` are those of /v1/recommendations."""
        return await self._get_api_client().post_request("/v1/recommendations", RecommendationRequest, parameters)

    async def rank(self, candidates: Sequence[str | int], **parameters: Any) -> RecommendationResponse:
        """Have a worker order `candidates`. Each is returned once, and unknown ids come last."""
        return await self._get_api_client().post_request(
            "/v1/rank", RankRequest, parameters | {"candidates": candidates}
        )

    async def picks(
        self, feed: str = DEFAULT_FEED, *, from_start: bool = False, idle: float | None = None
    ) -> AsyncGenerator[Recommendation]:
        """Return the deduplicated recommendations of `feed` from now on, until none arrives for `idle` seconds."""
        batches = await self._open_reader(feed, from_start, idle)

        async def iter_recommendations() -> AsyncGenerator[Recommendation]:
            async with aclosing(batches):
                async for batch in batches:
                    for recommendation in batch:
                        yield recommendation

        return iter_recommendations()

    async def _open_reader(
        self, feed: str, from_start: bool, idle_timeout: float | None
    ) -> AsyncGenerator[list[Recommendation]]:
        async def iter_batches() -> AsyncGenerator[list[Recommendation]]:
            seen_ids: OrderedDict[str, None] = OrderedDict()
            get_time = asyncio.get_running_loop().time
            try:
                async with open_recommendations(self._settings, from_start, feed) as consumer:
                    yield []
                    last_record_time = get_time()
                    while self._is_open:
                        if records_by_partition := await consumer.getmany(timeout_ms=100):
                            yield _decode_new_recommendations(chain(*records_by_partition.values()), seen_ids)
                            last_record_time = get_time()
                        elif idle_timeout is not None and get_time() - last_record_time > idle_timeout:
                            return
            finally:
                self._readers.discard(reader)

        self._check_open()
        reader = iter_batches()
        self._readers.add(reader)
        await anext(reader)  # Seek now, so that the recommendation for the caller's next event is not missed.
        return reader

    async def _apply_item_updates(self, updates: ItemUpdates) -> ItemChanges:
        self._check_open()
        if not self._item_writer:
            self._item_writer = ItemWriter(self._settings, self._timeout)
            self._exit_stack.push_async_callback(self._item_writer.aclose)
        return await self._item_writer.apply_updates(updates)

    async def _produce_records(self, topic: str, records: Iterable[KeyedRecord]) -> None:
        self._check_open()
        try:
            async with asyncio.timeout(self._timeout):
                async with self._setup_lock:
                    if topic not in self._existing_topics:
                        await ensure_partitions(self._settings, topic)
                        self._existing_topics.add(topic)
                    if not self._producer:
                        self._producer = await self._exit_stack.enter_async_context(open_producer(self._settings))
                futures = [await self._producer.send(topic, value, key.encode()) for key, value in records]
                await asyncio.gather(*futures)
        except TimeoutError:
            raise BrokerUnavailableError(
                f"Kafka at {self._settings.brokers} has not acknowledged a write to {topic} in {self._timeout:g} s. "
                "The write may still succeed; an event with an event_id is safe to retry."
            ) from None

    def _encode_event(self, fields: Fields) -> KeyedRecord:
        for name in _require_mapping(fields).keys() - EVENT_FIELDS:
            raise BadEvent(f"unknown field {name!r}; expected one of {', '.join(EVENT_FIELDS)}")
        return self._encoder.encode_event(fields)

    def _get_api_client(self) -> ApiClient:
        self._check_open()
        if not self._api_client:
            raise UsageError('This call needs the HTTP address of a worker, as in Client(url="http://127.0.0.1:8000").')
        return self._api_client

    def _check_open(self) -> None:
        if not self._is_open:
            raise UsageError("The client is not open. Use it inside its `with` or `async with` block.")


class Client:
    """A blocking, thread-safe client that runs an `AsyncClient` on a background thread. The constructor connects."""

    def __init__(self, *, timeout: float = 30, url: str = "", **settings: Any) -> None:
        self._client = AsyncClient(timeout=timeout, url=url, **settings)
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="nextpick", daemon=True)
        self._thread.start()
        try:
            self._run_coroutine(self._client.__aenter__())
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        if not self._loop.is_closed():
            self._run_coroutine(self._shut_down())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def send(self, *events: Fields) -> None:
        self._run_coroutine(self._client.send(*events))

    def send_impressions(self, *impressions: Fields) -> None:
        self._run_coroutine(self._client.send_impressions(*impressions))

    def send_items(
        self,
        *items: Fields,
        replace: bool = False,
        snapshot: bool = False,
        max_removed: float = DEFAULT_MAX_REMOVED_PERCENT,
    ) -> ItemChanges:
        coroutine = self._client.send_items(*items, replace=replace, snapshot=snapshot, max_removed=max_removed)
        return self._run_coroutine(coroutine)

    def withdraw_items(self, *item_ids: str | int) -> ItemChanges:
        return self._run_coroutine(self._client.withdraw_items(*item_ids))

    def send_users(self, *users: Fields) -> None:
        self._run_coroutine(self._client.send_users(*users))

    def recommend(self, **parameters: Any) -> RecommendationResponse:
        return self._run_coroutine(self._client.recommend(**parameters))

    def rank(self, candidates: Sequence[str | int], **parameters: Any) -> RecommendationResponse:
        return self._run_coroutine(self._client.rank(candidates, **parameters))

    def picks(
        self, feed: str = DEFAULT_FEED, *, from_start: bool = False, idle: float | None = None
    ) -> Generator[Recommendation]:
        batches = self._run_coroutine(self._client._open_reader(feed, from_start, idle))

        async def read_batch() -> list[Recommendation] | None:
            return await anext(batches, None)

        def iter_recommendations() -> Generator[Recommendation]:
            try:
                while not self._loop.is_closed() and (batch := self._run_coroutine(read_batch())) is not None:
                    yield from batch
            except GeneratorExit:
                if not self._loop.is_closed():
                    self._loop.call_soon_threadsafe(asyncio.ensure_future, batches.aclose())
                raise

        return iter_recommendations()

    async def _shut_down(self) -> None:
        await self._client.close()
        # Other threads may be blocked on these tasks, which must therefore finish before the loop stops.
        if pending_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(pending_tasks, timeout=1)
            for task in pending_tasks:
                task.cancel()
            await asyncio.wait(pending_tasks)

    def _run_coroutine[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        if self._loop.is_closed():
            coroutine.close()
            self._client._check_open()
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


def _encode_records[T](values: Iterable[Any], encode: Callable[[Any], T], record_type: str) -> list[T]:
    records = []
    for position, value in enumerate(values, 1):
        try:
            records.append(encode(value))
        except (ValueError, OverflowError) as error:
            raise BadEvent(f"Nothing was sent, because of {record_type} {position}: {error}") from None
    return records


def _encode_impression(fields: Fields) -> KeyedRecord:
    return encode_reported_impression(_require_mapping(fields))


def _encode_user(fields: Fields) -> KeyedRecord:
    metadata = validate_metadata(_require_mapping(fields), "user")
    return KeyedRecord(metadata["user_id"], encode_metadata(metadata))


def _require_mapping(fields: object) -> Fields:
    if not isinstance(fields, Mapping):
        raise BadEvent(f"expected a dict, got a {type(fields).__name__}. Pass several as *records")
    return fields


def _decode_new_recommendations(records: Iterable[Any], seen_ids: OrderedDict[str, None]) -> list[Recommendation]:
    """Decode the `records` whose id is not in `seen_ids`, and add their ids to it."""
    recommendations = []
    for record in records:
        try:
            recommendation = msgspec.json.decode(record.value or b"", type=Recommendation)
        except msgspec.DecodeError as error:
            location = f"{record.topic}:{record.partition}:{record.offset}"
            raise NextpickError(f"The record at {location} is not a recommendation: {error}") from None
        if recommendation.id not in seen_ids:
            seen_ids[recommendation.id] = None
            recommendations.append(recommendation)
            if len(seen_ids) > DEDUPLICATION_WINDOW_SIZE:
                seen_ids.popitem(last=False)
    return recommendations

"""POST /v1/events, for applications that have no Kafka client."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from aiohttp import web

from nextpick.config.settings import Settings
from nextpick.records.codecs import EventEncoder
from nextpick.records.events import Event, MissingIdError, make_record_parser, validate_event_fields
from nextpick.streams.http.intake import is_json_array, map_records, split_records, write_records
from nextpick.streams.http.responses import build_json_response
from nextpick.streams.http.scheduling import ParseQueue, limit_concurrency
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics

MAX_ENCODER_THREADS = 4  # Avro is encoded in threads, which compete with the event loop for the GIL


class EventHandler:
    def __init__(self, settings: Settings, producer: BufferedProducer, partition_counts: Mapping[str, int]) -> None:
        self._producer, self._partition_counts = producer, partition_counts
        self._topic, self._encoder = Topics.from_settings(settings).events, EventEncoder(settings)
        self._parse_object = make_record_parser("json", dict[str, Any])
        self._parse_queue, self._encoder_semaphore = ParseQueue(), asyncio.Semaphore(MAX_ENCODER_THREADS)

    async def handle_post(self, request: web.Request) -> web.Response:
        """Accept one event or an array of events. If any is invalid, none is sent.

        An array's events that have no item, or only placeholder ids, are skipped and counted in the response.
        """
        body = await request.read()
        parsed_events = await self._parse_queue.run_parser(partial(self._parse_events, body), len(body))
        events = [event for event in parsed_events if event is not None]
        async with limit_concurrency(self._encoder_semaphore, "event requests"):
            encode_events = partial(map_records, self._encoder.encode_validated_event, events, "event")
            records = await self._encoder.run_encoding(encode_events)
        await write_records(self._producer, self._topic, self._partition_counts[self._topic], records, "event")
        skipped_count = len(parsed_events) - len(events)
        counts = {"accepted": len(records)} | ({"skipped": skipped_count} if skipped_count else {})
        return build_json_response(counts, 202)

    def _parse_events(self, body: bytes) -> list[Event | None]:
        parse_event = partial(self._parse_event, is_skippable=is_json_array(body))
        return map_records(parse_event, split_records(body, "event"), "event")

    def _parse_event(self, value: bytes, is_skippable: bool) -> Event | None:
        try:
            return validate_event_fields(self._parse_object(value))
        except MissingIdError as error:
            if is_skippable and (error.lacks_item or error.has_placeholder):
                return None
            raise

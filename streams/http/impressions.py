"""POST /v1/impressions, with which consumers of the recommendation topics report what they displayed."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from aiohttp import web

from nextpick.config.settings import Settings
from nextpick.records.events import KeyedRecord, make_record_parser
from nextpick.records.impressions import encode_reported_impression
from nextpick.streams.http.intake import map_records, split_records, write_records
from nextpick.streams.http.responses import build_json_response
from nextpick.streams.http.scheduling import ParseQueue
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import Topics

_parse_object = make_record_parser("json", dict[str, Any])


class ImpressionHandler:
    def __init__(self, settings: Settings, producer: BufferedProducer, partition_counts: Mapping[str, int]) -> None:
        self._producer, self._partition_counts = producer, partition_counts
        self._topic, self._parse_queue = Topics.from_settings(settings).impressions, ParseQueue()

    async def handle_post(self, request: web.Request) -> web.Response:
        """Accept one impression or an array of them. If any is invalid, none is sent."""
        body = await request.read()
        records = await self._parse_queue.run_parser(partial(_encode_impressions, body), len(body))
        await write_records(self._producer, self._topic, self._partition_counts[self._topic], records, "impression")
        return build_json_response({"accepted": len(records)}, 202)


def _encode_impressions(body: bytes) -> list[KeyedRecord]:
    values = split_records(body, "impression")
    return map_records(lambda value: encode_reported_impression(_parse_object(value)), values, "impression")

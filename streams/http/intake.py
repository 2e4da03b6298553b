"""The steps that the endpoints for events and for impressions share. `record_type` names a record in errors."""

import asyncio
from collections.abc import Callable, Iterable

import msgspec

from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent, KeyedRecord
from nextpick.streams.http.responses import ApiError
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.kafka.topics import compute_partition

MAX_RECORDS_PER_REQUEST = 1000
ACK_TIMEOUT_SECONDS = 10


def is_json_array(body: bytes) -> bool:
    return body.lstrip().startswith(b"[")


def split_records(body: bytes, record_type: str) -> list[bytes]:
    """Return the elements of a JSON array, or else `body` itself."""
    try:
        values = list(map(bytes, msgspec.json.decode(body, type=list[msgspec.Raw]))) if is_json_array(body) else [body]
    except (msgspec.DecodeError, RecursionError) as error:
        raise ApiError(str(error)) from None
    if len(values) > MAX_RECORDS_PER_REQUEST:
        raise ApiError(f"The request has {len(values)} {record_type}s; the limit is {MAX_RECORDS_PER_REQUEST}.", 413)
    return values


def map_records[Input, Output](
    convert_record: Callable[[Input], Output], records: Iterable[Input], record_type: str
) -> list[Output]:
    """Convert all of `records`, or raise an `ApiError` for the first failure."""
    results: list[Output] = []
    try:
        for record in records:
            results.append(convert_record(record))
    except BadEvent as error:
        label = f"{record_type.capitalize()} {len(results) + 1}"
        raise ApiError(f"{label} is invalid, so no {record_type} was accepted: {error}") from None
    except NextpickError as error:  # the schema registry failed
        raise ApiError(f"No {record_type} was accepted. {error}", 503) from None
    return results


async def write_records(
    producer: BufferedProducer, topic: str, partition_count: int, records: Iterable[KeyedRecord], record_type: str
) -> None:
    """Return when Kafka has acknowledged `records`, or raise a 503 `ApiError`."""
    try:
        async with asyncio.timeout(ACK_TIMEOUT_SECONDS):
            await producer.wait_for_capacity()
            for key, value in records:
                producer.enqueue_records(topic, compute_partition(key, partition_count), [(key.encode(), value, None)])
            await producer.flush()
    except TimeoutError:
        raise ApiError(
            f"Kafka has not acknowledged the {record_type}s in {ACK_TIMEOUT_SECONDS} s. They may still be written.", 503
        ) from None

"""The messages of the counts topic."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Literal

import msgspec

from nextpick.serving.online.observations import Observation

COUNTS_FORMAT: Literal[1] = 1
MAX_MESSAGE_BYTES = 32 << 10  # it exceeds the largest observation, and a ranker's weights
MAX_MESSAGE_OBSERVATIONS = 256


class CountsMessage(msgspec.Struct, array_like=True, gc=False):
    """What one worker has learned since its previous message. The field order is a stored format."""

    format: Literal[1]
    observations: list[Observation]
    weights: dict[str, bytes] = {}  # by feed, from `RankerModel.export_weights`


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(CountsMessage).decode


def encode_observations(
    observations: Sequence[Observation], max_count: int = MAX_MESSAGE_OBSERVATIONS
) -> Iterator[bytes]:
    """Yield `observations` in order, as messages of at most `max_count` of them and MAX_MESSAGE_BYTES."""
    for chunk in batched(observations, max_count, strict=False):
        message = _encode(CountsMessage(COUNTS_FORMAT, list(chunk)))
        if len(message) <= MAX_MESSAGE_BYTES:
            yield message
        else:
            yield from encode_observations(chunk, len(chunk) // 2)


def encode_weights(feed: str, weights: bytes) -> bytes:
    return _encode(CountsMessage(COUNTS_FORMAT, [], {feed: weights}))


def decode_message(value: bytes | None) -> CountsMessage:
    """Raise ValueError if no worker of this version can have written `value`."""
    if value and len(value) > MAX_MESSAGE_BYTES:
        raise ValueError(f"The message has {len(value)} bytes; expected at most {MAX_MESSAGE_BYTES}.")
    try:
        return _decode(value or b"")
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ValueError(f"The message does not have format {COUNTS_FORMAT}: {error}") from None

"""The records of the withheld topic. A key is a whole entry, and a value is the format and the arrival time."""

from typing import Literal

import msgspec

from nextpick.records.events import EpochSeconds
from nextpick.sessions.withheld_items import WithholdingEntry

WITHHELD_FORMAT = 1

_encode = msgspec.msgpack.Encoder().encode
_decode_key = msgspec.msgpack.Decoder(WithholdingEntry).decode
_decode_value = msgspec.msgpack.Decoder(tuple[Literal[1], EpochSeconds]).decode


def encode_entry_record(entry: WithholdingEntry, arrival_time: float | None) -> tuple[bytes, bytes | None]:
    """Return the key and the value of `entry`. An `arrival_time` of None gives a tombstone."""
    return _encode(entry), None if arrival_time is None else _encode((WITHHELD_FORMAT, arrival_time))


def decode_entry_record(key: bytes | None, value: bytes | None) -> tuple[WithholdingEntry, float | None] | None:
    """Return the entry and its arrival time, or None if no worker can have written the record."""
    try:
        return _decode_key(key or b""), None if value is None else _decode_value(value)[1]
    except msgspec.DecodeError, ValueError:
        return None

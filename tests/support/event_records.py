"""Property-test helpers for event decoders."""

import math

import msgspec
from hypothesis import strategies as st

from nextpick.records.events import BadEvent, Event, parse_context


def assert_rejected_or_storable(decode, value):
    """Assert that `decode` raises `BadEvent` for `value`, or returns events that survive a changelog round trip."""
    try:
        events = decode(value, 99.0)
    except BadEvent:
        return
    for event in events:
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(event), type=Event) == event
        assert event.item_id and event.partition_key and 0 <= event.timestamp < 1e11
        assert event.rating is None or math.isfinite(event.rating)
        assert all(isinstance(context_value, str) for _, context_value in parse_context(event.context))


def corrupt_bytes(value):
    """Return a strategy for `value` with up to four consecutive bytes replaced."""
    return st.builds(
        lambda offset, length, replacement: value[:offset] + replacement + value[offset + length :],
        st.integers(0, len(value)),
        st.integers(0, 4),
        st.binary(max_size=4),
    )

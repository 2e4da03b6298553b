"""The keys and values of the changelog.

A record's key is [epoch, session or profile key], or [epoch, None] for the partition's applied offsets.

A session's record stores its canary assignments for feeds other than the default as (feed name, assignment) pairs after
its (source_id, offset) pairs. Version 0.1.0 keeps pairs that it does not know, so the format is still 1, and both
versions can share a changelog during a rolling upgrade or after a downgrade. A non-empty archive is the last pair.
"""

from typing import Any

import msgpack
import msgspec

from nextpick.errors import NextpickError
from nextpick.sessions.session import drop_older_interactions
from nextpick.sessions.store import StoredSession

CHANGELOG_FORMAT = 1
_ARCHIVE_NAME = "\0archive"  # no feed name contains NUL

# Compaction compares keys as bytes, so the packer's options are part of the format. Only the event loop uses it.
encode_key = msgpack.Packer(use_bin_type=True).pack
decode_key = msgpack.unpackb
# msgspec writes the same bytes in a third of the time, and each checkpoint encodes every changed session.
encode_value = msgspec.msgpack.Encoder().encode
_decode_value = msgspec.msgpack.Decoder().decode


def encode_session(session: StoredSession) -> bytes:
    pairs: tuple[int | str | bytes, ...] = session.last_applied_offsets
    if session.feed_states:
        for feed, state in session.feed_states.items():
            if state.canary_assignment:
                pairs += feed, state.canary_assignment
    if session.archive:
        pairs += _ARCHIVE_NAME, session.archive
    return encode_value(
        (
            CHANGELOG_FORMAT,
            session.packed,
            session.interaction_count,
            session.length,
            session.last_timestamp,
            session.user_id,
            session.canary_assignment,
            pairs,
            session.last_stream_time,
        )
    )


def decode_session(value: bytes, session_class: type[StoredSession], epoch: int) -> StoredSession:
    session = session_class(epoch=epoch)
    (
        session.packed,
        session.interaction_count,
        session.length,
        session.last_timestamp,
        session.user_id,
        session.canary_assignment,
        pairs,
        session.last_stream_time,
    ) = decode_fields(value)
    while pairs and type(pairs[-2]) is str:
        value, name = pairs.pop(), pairs.pop()
        if name == _ARCHIVE_NAME:
            session.archive = value
        else:
            session.get_feed_state(name).canary_assignment = value
    session.last_applied_offsets = tuple(pairs)
    return session


def decode_fields(value: bytes) -> list[Any]:
    """Return the fields that follow the format in the `value` of a session or of the applied offsets."""
    version, *fields = _decode_value(value)
    if version != CHANGELOG_FORMAT:
        raise NextpickError(f"Stored sessions have format {version}; this nextpick reads {CHANGELOG_FORMAT}.")
    return fields


def truncate_changelog_record(value: bytes) -> bytes | None:
    """Drop the older half of the interactions in a session's or a profile's record, and at last its archive.

    Return None if nothing can be dropped.
    """
    version, packed, interaction_count, *other_fields = _decode_value(value)
    if not isinstance(packed, bytes):  # the offsets record has no interactions
        return None
    *_, pairs, _ = other_fields
    if interaction_count > 1:
        packed, interaction_count = drop_older_interactions(packed, interaction_count)
    elif pairs[-2:-1] == [_ARCHIVE_NAME]:
        del pairs[-2:]
    else:
        return None
    return encode_value((version, packed, interaction_count, *other_fields))

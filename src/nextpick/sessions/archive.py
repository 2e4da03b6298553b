"""What a session or a profile keeps of the interactions that it has dropped: their feedback, and their item ids."""

from collections.abc import Iterable, Sequence

import msgspec

from nextpick.config.event_types import EventTypes
from nextpick.sessions.session import Interaction

# Both limits drop the oldest entries, and keep a changelog record below Kafka's default limit of 1 MB.
MAX_FEEDBACK_COUNT = 500
MAX_ITEM_ID_BYTES = 200_000  # 5,400 UUIDs, or 25,000 ids of seven characters
_SEPARATOR = b"\0"  # no id contains NUL


class Archive(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Both fields are oldest first. The field order is part of the changelog format."""

    feedback: tuple[Interaction, ...] = ()
    joined_item_ids: bytes = b""  # each id is followed by _SEPARATOR

    def list_item_ids(self) -> list[str]:
        return self.joined_item_ids.decode().split(_SEPARATOR.decode())[:-1]


_decode = msgspec.msgpack.Decoder(Archive).decode


def decode_archive(archive: bytes) -> Archive:
    return _decode(archive) if archive else Archive()


def encode_archive(interactions: Sequence[Interaction]) -> bytes:
    """Return an archive of all `interactions`, for a query that has no room for them in its session."""
    return extend_archive(b"", interactions, [interaction.item_id for interaction in interactions])


def extend_archive(archive: bytes, feedback: Sequence[Interaction], item_ids: Sequence[str]) -> bytes:
    """Return `archive` with `feedback` and `item_ids` as its newest entries."""
    if not feedback and not item_ids:
        return archive
    previous = decode_archive(archive)
    added_ids = dict.fromkeys(item_id.encode() + _SEPARATOR for item_id in item_ids)
    joined_ids = _SEPARATOR + previous.joined_item_ids
    for item_id in added_ids:
        joined_ids = joined_ids.replace(_SEPARATOR + item_id, _SEPARATOR)
    joined_ids = (joined_ids + b"".join(added_ids))[-MAX_ITEM_ID_BYTES - 1 :].partition(_SEPARATOR)[2]
    added_feedback = (
        Interaction(each.item_id, each.event_type, each.timestamp, rating=each.rating) for each in feedback
    )
    return msgspec.msgpack.encode(Archive((*previous.feedback, *added_feedback)[-MAX_FEEDBACK_COUNT:], joined_ids))


def select_feedback(interactions: Iterable[Interaction], event_types: EventTypes) -> tuple[Interaction, ...]:
    """Return the `interactions` that mean more or less than a plain view: by their type, or by having a rating."""
    get_meaning = event_types.get_meaning
    return tuple(
        interaction
        for interaction in interactions
        if interaction.rating is not None
        or (meaning := get_meaning(interaction.event_type)).is_feedback
        or meaning.polarity == "passive"  # 0.1.0 stored these in sessions
    )

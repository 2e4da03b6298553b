"""A session is its recent interactions, and so is a user's profile. Hidden states derived from them are a cache."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from math import nan
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

import msgspec

from nextpick.records.events import ContextText, Id

MAX_SESSION_EVENTS = 40
MAX_PROFILE_EVENTS = 220
# Dropping old interactions in blocks keeps a rebuild from the remaining ones exact, at two model steps an event.
EVICTION_BATCH_SIZE = 20


class Interaction(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """An event as its session stores it. The field order is part of the changelog and forwarding formats."""

    item_id: Id
    event_type: Id
    timestamp: float  # epoch seconds; NaN in a log with no timestamps
    context: ContextText | None = None
    event_id: Id | None = None
    rating: float | None = None


_encode = msgspec.msgpack.Encoder().encode
_decode_interactions = msgspec.msgpack.Decoder(list[Interaction]).decode
_INTERACTION_HEADER = b"\x96"  # msgpack's header for an array of six
_ARRAY16_HEADER = b"\xdc"


def pack_interactions(interactions: Sequence[Interaction]) -> bytes:
    """Encode `interactions` as consecutive msgpack arrays, so that adding one is an append."""
    return _encode(interactions)[1 if len(interactions) < 16 else 3 :]  # without the header of the list


def unpack_interactions(packed: bytes, count: int) -> list[Interaction]:
    """Decode the `count` interactions in `packed`, validating the type and length of each field."""
    return _decode_interactions(_ARRAY16_HEADER + count.to_bytes(2) + packed)


def drop_older_interactions(packed: bytes, count: int) -> tuple[bytes, int]:
    """Return the newer half of the `count` interactions in `packed`, rounded up, and its length."""
    interactions = unpack_interactions(packed, count)[count // 2 :]
    return pack_interactions(interactions), len(interactions)


# A struct is several times cheaper to create than an instance of an ABC, and there is one for each event.
if TYPE_CHECKING:
    _InteractionSequence = Sequence[Interaction]
else:
    _InteractionSequence = type("_InteractionSequence", (), {"__slots__": ()})


class PackedInteractions(msgspec.Struct, _InteractionSequence, gc=False):
    """An immutable copy of a session's interactions. It is decoded on first use, which most events never need."""

    packed: bytes
    _count: int
    _interactions: list[Interaction] | None = None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Interaction]:
        return iter(self._unpack())

    def __getitem__(self, index: Any) -> Any:
        return self._unpack()[index]

    def _unpack(self) -> list[Interaction]:
        if self._interactions is None:
            self._interactions = unpack_interactions(self.packed, self._count)
        return self._interactions


class FeedState(msgspec.Struct, gc=False):
    """What one feed keeps about one session or profile."""

    canary_assignment: int = 0  # see CanaryAssignment.encode
    # The serving variant that caches its hidden state and its last list, if any, and its row in that cache.
    cache_id: int = 0
    cache_row: int = 0
    # The online metrics in which the next interaction scores the last list, and this session's totals there.
    metrics: object = None
    case_count: int = 0
    hit_count: int = 0


class Session(FeedState, gc=False):
    """A session is its own `FeedState` for the default feed, which saves an object for each session in memory."""

    capacity: ClassVar[int] = MAX_SESSION_EVENTS

    packed: bytes = b""
    interaction_count: int = 0  # in `packed`
    length: int = 0  # including the interactions that have been dropped
    last_timestamp: float = nan
    user_id: str | None = None
    feed_states: dict[str, FeedState] | None = None  # of the other feeds
    archive: bytes = b""  # what remains of the dropped interactions; see the `archive` module
    # The result of `select_feedback` on `archive` and `packed`. It is a cache, which the sessionizer fills.
    feedback: tuple[Interaction, ...] | None = None

    def get_interactions(self) -> list[Interaction]:
        return unpack_interactions(self.packed, self.interaction_count)

    def has_event(self, event_id: str, item_id: str) -> bool:
        """The lines of one order may share `event_id`, so it takes `item_id` too to identify an event."""
        # `find` is faster than `in`, which first tries to read its operand as an integer.
        is_substring = self.packed.find(event_id.encode()) >= 0
        return is_substring and any(
            each.event_id == event_id and each.item_id == item_id for each in self.get_interactions()
        )

    def has_item(self, item_id: str) -> bool:
        return self.packed.find(_INTERACTION_HEADER + _encode(item_id)) >= 0

    def add_interaction(self, interaction: Interaction) -> list[Interaction] | None:
        """Insert `interaction` in timestamp order. Return None for a mere append, else the dropped interactions."""
        self.length += 1
        if self.interaction_count < self.capacity and not interaction.timestamp < self.last_timestamp:
            self.packed += _encode(interaction)
            self.interaction_count += 1
            self.last_timestamp = interaction.timestamp
            return None
        interactions = self.get_interactions()
        interactions.insert(bisect_right(interactions, interaction.timestamp, key=attrgetter("timestamp")), interaction)
        dropped = interactions[:EVICTION_BATCH_SIZE] if len(interactions) > self.capacity else []
        del interactions[: len(dropped)]
        self.packed, self.interaction_count = pack_interactions(interactions), len(interactions)
        self.last_timestamp = interactions[-1].timestamp
        return dropped

    def reset(self) -> None:
        self.packed, self.interaction_count, self.length, self.last_timestamp, self.user_id = b"", 0, 0, nan, None
        self.archive, self.feedback = b"", None

    def get_feed_state(self, feed: str) -> FeedState:
        """Return the state of a feed other than the default, creating it if necessary."""
        if self.feed_states is None:
            self.feed_states = {}
        return self.feed_states.get(feed) or self.feed_states.setdefault(feed, FeedState())


class Profile(Session, gc=False):
    """A user's interactions across sessions and devices."""

    capacity: ClassVar[int] = MAX_PROFILE_EVENTS

"""What the stages of `Processor.process_batch` pass to each other.

A source is a sequence of events with increasing offsets: one partition of the events topic under one topic id. The
profile updates that one state partition derives from a source are a source too. Replays are detected by source.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

import msgspec
from aiokafka import ConsumerRecord, TopicPartition

from nextpick.records.events import Event
from nextpick.sessions.sessionizer import ProfileUpdate, SessionUpdate

# An event's offset is its record's offset, shifted left by this, plus its index among the record's items.
# It is part of the stored formats, and limits MAX_ITEMS_PER_RECORD to 1,024.
ITEM_INDEX_BITS = 10

# A source id is topic_id_hash << 32 | partition. That of profile updates also has (sender + 1) << 16.
SOURCE_PARTITION_MASK = 0xFFFF
SOURCE_SENDER_MASK = 0xFFFF << 16

NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


def make_source_id(topic_id_hash: int, partition: int) -> int:
    return topic_id_hash << 32 | partition


def make_profile_source_id(source_id: int, sender: int) -> int:
    """Return the source of the profile updates that state partition `sender` derives from `source_id`."""
    return source_id | (sender + 1) << 16


def parse_source_id(source_id: int) -> tuple[int, int]:
    """Return the topic id hash and the partition of the events topic."""
    return source_id >> 32, source_id & SOURCE_PARTITION_MASK


class Envelope[Payload](msgspec.Struct, array_like=True, forbid_unknown_fields=True, gc=False):
    """A payload with its event's offset and record time in the events topic. The field order is a stored format."""

    offset: NonNegativeInt
    record_time: Annotated[float, msgspec.Meta(ge=-1e16, le=1e16)]  # any Kafka timestamp in seconds, but not NaN
    payload: Payload


class SourceBatch(msgspec.Struct, gc=False):
    """Events or else profile updates from one source, in order, read by the owner of the state `partition`."""

    topic_partition: TopicPartition  # of the events topic or the forwarded topic
    partition: int
    source_id: int
    events: list[Envelope[Event]]
    profile_updates: list[Envelope[ProfileUpdate]] = []
    forwarded_record: ConsumerRecord | None = None  # None if the events come directly from the events topic
    outgoing_events: list[Envelope[Event]] = []  # those that `Repartitioner` has sent to other workers


class OutgoingProfileUpdates(NamedTuple):
    source_id: int
    sender: int  # the state partition of their sessions
    envelopes: list[Envelope[ProfileUpdate]]


class AppliedBatch(NamedTuple):
    updates: list[SessionUpdate]
    record_times: list[float]  # of the events that were applied to sessions, for the latency metric
    profile_updates: list[OutgoingProfileUpdates]
    outgoing_events: Sequence[Envelope[Event]] = ()  # forwarded and not yet applied; each has a `user_id`

"""The one path that moves data between partitions: events to their session, and profile updates to their user."""

from typing import Any, Literal

import msgspec

from nextpick.records.events import BadEvent, Event
from nextpick.sessions.session import MAX_SESSION_EVENTS, drop_older_interactions, unpack_interactions
from nextpick.sessions.sessionizer import ProfileUpdate
from nextpick.streams.kafka.producer import BufferedProducer, ProducerRecord
from nextpick.streams.worker.batches import (
    SOURCE_PARTITION_MASK,
    SOURCE_SENDER_MASK,
    Envelope,
    NonNegativeInt,
    OutgoingProfileUpdates,
    SourceBatch,
)
from nextpick.streams.worker.metrics import WorkerMetrics
from nextpick.streams.worker.partitioning import compute_partitions, group_by_partition
from nextpick.streams.worker.session_table import SessionTable
from nextpick.utils.arrays import split_into_chunks

TARGET_FORWARDED_BYTES = 60_000  # limit for a record of several envelopes
MAX_ENVELOPE_COUNT = 256  # so that a record seldom exceeds that limit, and has to be encoded again in halves
MAX_FORWARDED_BYTES = 1 << 20  # limit for a record of one envelope


class ForwardedMessage(msgspec.Struct, array_like=True, gc=False):
    """Events or profile updates from one source to one partition, in order. The field order is a stored format."""

    format: Literal[1]
    source_id: NonNegativeInt
    events: list[Envelope[Event]] = []
    profile_updates: list[Envelope[ProfileUpdate]] = []
    sender: NonNegativeInt = 0  # of the profile updates: the state partition of their sessions


_decode_message = msgspec.msgpack.Decoder(ForwardedMessage).decode
_decode_context = msgspec.json.Decoder(dict[str, Any]).decode


class Repartitioner:
    def __init__(
        self, forwarded_topic: str, session_table: SessionTable, producer: BufferedProducer, metrics: WorkerMetrics
    ) -> None:
        self._topic, self._session_table, self._producer = forwarded_topic, session_table, producer
        self._metrics = metrics

    def route_events(self, batches: list[SourceBatch]) -> list[SourceBatch]:
        """Forward the events of other workers' partitions, and return the rest in a batch for each partition.

        One checkpoint covers all of a worker's partitions, so events between them need not pass through Kafka.
        """
        return [each for batch in batches for each in self._route_batch(batch)]

    def route_profile_updates(self, batches: list[OutgoingProfileUpdates]) -> None:
        """Forward each update to its user's partition.

        It goes through Kafka even if that is its session's partition, or a crash between the changelog records of
        the session and of the profile would lose it.
        """
        for source_id, sender, envelopes in batches:
            keys = [(envelope.payload.event.user_id or "").encode() for envelope in envelopes]
            partitions = compute_partitions(keys, self._session_table.partition_count)
            for partition, updates in group_by_partition(partitions, envelopes).items():
                self._producer.enqueue_records(self._topic, partition, encode_forwarded(updates, source_id, sender))

    def _route_batch(self, batch: SourceBatch) -> list[SourceBatch]:
        if batch.forwarded_record is not None:
            return [batch]
        keys = [(each.payload.session_id or each.payload.partition_key).encode() for each in batch.events]
        moved_events = group_by_partition(compute_partitions(keys, self._session_table.partition_count), batch.events)
        local_events = moved_events.pop(batch.partition, [])
        local_batch = SourceBatch(batch.topic_partition, batch.partition, batch.source_id, local_events)
        routed_batches = [local_batch]
        for partition, events in moved_events.items():
            self._metrics.forwarded.inc(len(events))
            if partition in self._session_table.partitions:
                routed_batches.append(SourceBatch(batch.topic_partition, partition, batch.source_id, events))
            else:
                self._producer.enqueue_records(self._topic, partition, encode_forwarded(events, batch.source_id))
                local_batch.outgoing_events += events
        return routed_batches


def encode_forwarded(envelopes: list[Envelope[Any]], source_id: int, sender: int | None = None) -> list[ProducerRecord]:
    """Encode events or, given a `sender`, profile updates. A record holds many, since Kafka's cost is per record."""
    if len(envelopes) > MAX_ENVELOPE_COUNT:
        parts = [envelopes[rows] for rows in split_into_chunks(len(envelopes), MAX_ENVELOPE_COUNT)]
        return [record for part in parts for record in encode_forwarded(part, source_id, sender)]
    if sender is None:
        value = msgspec.msgpack.encode(ForwardedMessage(1, source_id, envelopes))
    else:
        value = msgspec.msgpack.encode(ForwardedMessage(1, source_id, [], envelopes, sender))
    if len(value) <= TARGET_FORWARDED_BYTES or len(envelopes) == 1:
        return [(None, value, None)]
    halves = envelopes[: len(envelopes) // 2], envelopes[len(envelopes) // 2 :]
    return [record for half in halves for record in encode_forwarded(half, source_id, sender)]


def decode_forwarded(value: bytes | None, partition: int, partition_count: int) -> ForwardedMessage:
    """Decode a record from `partition` of the forwarded topic. Raise `BadEvent` if no worker can have written it."""
    try:
        if not value or len(value) > MAX_FORWARDED_BYTES:
            raise ValueError(f"it has {len(value or b'')} bytes; expected 1 to {MAX_FORWARDED_BYTES}")
        message = _decode_message(value)
        source_id = message.source_id
        if source_id & SOURCE_SENDER_MASK or message.sender >= partition_count:
            raise ValueError(f"source {source_id} or sender {message.sender} is out of range")
        if message.events:
            # Such events would advance the offsets that this partition has applied from the events topic itself.
            if (source_id & SOURCE_PARTITION_MASK) % partition_count == partition or message.profile_updates:
                raise ValueError(f"events from source {source_id} are not forwarded to partition {partition}")
            _validate_events([envelope.payload for envelope in message.events])
        if message.profile_updates:
            _validate_profile_updates([envelope.payload for envelope in message.profile_updates])
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise BadEvent(f"the record is not a forwarded record of format 1: {str(error)[:200]}") from None
    return message


def truncate_forwarded_record(value: bytes) -> bytes | None:
    """Drop the older half of the session in a record of one profile update. Return None if it has one interaction."""
    message = _decode_message(value)
    if len(message.profile_updates) != 1 or (update := message.profile_updates[0].payload).interaction_count == 1:
        return None
    update.packed, update.interaction_count = drop_older_interactions(update.packed, update.interaction_count)
    return msgspec.msgpack.encode(message)


def _validate_events(events: list[Event]) -> None:
    """Check the fields that become state keys or are parsed later. The checks are batched, as this is the hot path."""
    if "\0" in "".join([event.session_id or event.user_id or "\0" for event in events]):
        raise ValueError("an event needs a session_id or a user_id that contains no NUL")
    _validate_contexts({event.context for event in events})


def _validate_contexts(contexts: set[str | None]) -> None:
    for context in filter(None, contexts):
        _decode_context(context)


def _validate_profile_updates(updates: list[ProfileUpdate]) -> None:
    contexts: set[str | None] = set()
    for update in updates:
        if not update.event.user_id or not 0 < update.interaction_count <= MAX_SESSION_EVENTS:
            raise ValueError(f"a profile update needs a user_id and 1 to {MAX_SESSION_EVENTS} interactions")
        for interaction in unpack_interactions(update.packed, update.interaction_count):
            contexts.add(interaction.context)
    _validate_events([update.event for update in updates])
    _validate_contexts(contexts)

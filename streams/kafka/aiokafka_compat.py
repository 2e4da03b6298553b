"""Every use of aiokafka's private API: patches, protocol messages that it lacks, and access to its clients' internals.

Importing this module changes nothing. The patches apply to the whole process when an `apply_*` function is called.
"""

import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import AbstractContextManager, closing
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple

import aiokafka.client
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, OffsetAndMetadata, TopicPartition, errors
from aiokafka.conn import AIOKafkaConnection, CloseReason, OAuthAuthenticator, collect_hosts, create_conn
from aiokafka.consumer import fetcher
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.protocol.admin import AlterConfigsResponse_v0, DescribeConfigsRequest
from aiokafka.protocol.api import Request, RequestStruct, Response
from aiokafka.protocol.commit import OffsetCommitRequest
from aiokafka.protocol.metadata import MetadataRequest, MetadataRequest_v4
from aiokafka.protocol.types import Array, Boolean, CompactArray, CompactString, Int8, Int16, Int32, Schema, String
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBase, _DefaultRecordBatchPy
from aiokafka.record.memory_records import MemoryRecords

from nextpick.streams.kafka.oauth import TokenProvider

MAX_REQUEST_BYTES = 1_040_000  # Azure Event Hubs closes the connection above 1,046,528, including the request header
NO_COMPRESSION, ZSTD_COMPRESSION = DefaultRecordBase.CODEC_NONE, DefaultRecordBase.CODEC_ZSTD

_PARTITION_HEADER_BYTES = 16
_LOG_OVERHEAD_BYTES = 12  # the base offset and the length field, which a batch's length excludes
_BATCH_PREFIX = struct.Struct(">8xi4xb")  # the batch's length and its format version
_TOPIC_RESOURCE_TYPE, _SET_OPERATION = 2, 0
_NO_HEADERS: list[tuple[str, bytes]] = []
_RAW_RECORDS = object()  # as a consumer's key deserializer, it disables the conversion to ConsumerRecord
_STALE_MEMBER_ERRORS = errors.IllegalGenerationError, errors.RebalanceInProgressError, errors.UnknownMemberIdError

_original_consumer_record, _original_step = fetcher.PartitionRecords._consumer_record, OAuthAuthenticator.step
_original_send, _original_close = AIOKafkaConnection.send, AIOKafkaConnection.close

Commits = dict[TopicPartition, OffsetAndMetadata]


def apply_patches() -> None:
    """Make clients report a rejected OAuth token, and read the batches at which they would fail on every restart."""
    OAuthAuthenticator.step = _step_with_error_challenge
    fetcher.MemoryRecords = _FetchedBatches
    fetcher.PartitionRecords._contains_abort_marker = _contains_abort_marker
    fetcher.PartitionRecords.__next__ = _get_next_record


def apply_worker_patches() -> None:
    """Call `apply_patches`, and add the patches that would be unexpected in an application that uses the client."""
    apply_patches()
    fetcher.PartitionRecords._consumer_record = _convert_record_unless_raw
    AIOKafkaConnection.send, AIOKafkaConnection.close = _send_if_open, _close_immediately
    # Otherwise many brokers would recreate a deleted topic on request, with one partition and no compaction.
    aiokafka.client.MetadataRequest = partial(MetadataRequest, allow_auto_topic_creation=False)


async def _step_with_error_challenge(self: OAuthAuthenticator, challenge: bytes | None) -> tuple[bytes, bool] | None:
    """Acknowledge an error challenge as RFC 7628 requires. aiokafka would ignore it and use the rejected connection."""
    if challenge and isinstance(self._sasl_oauth_token_provider, TokenProvider):
        return b"\x01", True
    return await _original_step(self, challenge)


def _contains_abort_marker(self: fetcher.PartitionRecords, batch: Any) -> bool:
    """Return whether the control `batch` aborts a transaction. Compaction leaves control batches with no record."""
    record = next(batch, None)
    return record is not None and ControlRecord.parse(record.key) == ABORT_MARKER


def _get_next_record(self: fetcher.PartitionRecords) -> Any:
    """Return the next record. The compiled parser raises on a header name that is not UTF-8, which brokers accept."""
    try:
        return next(self._records_iterator)
    except UnicodeDecodeError:
        # The patch applies to the whole process, and a user's deserializer can raise the same error.
        if callable(self._key_deserializer) or callable(self._value_deserializer):
            raise
        self._records.switch_to_lenient_parser(self.next_fetch_offset)
        self._records_iterator = self._unpack_records()
        return next(self._records_iterator)
    except StopIteration:
        self._records_iterator = None  # breaks a reference cycle
        raise


class _LenientBuffer(bytearray):
    """A buffer whose slices decode invalid UTF-8 with replacement characters, as Kafka's Java client does."""

    def __getitem__(self, index: Any) -> Any:
        value = super().__getitem__(index)
        return _LenientBuffer(value) if isinstance(index, slice) else value

    def decode(self, encoding: str = "utf-8", errors: str = "replace") -> str:
        return super().decode(encoding, errors)


class _LenientBatch(_DefaultRecordBatchPy):
    """aiokafka's pure Python parser, changed to accept header names that are not UTF-8."""

    _buffer: bytearray

    def _maybe_uncompress(self) -> None:
        super()._maybe_uncompress()
        self._buffer = _LenientBuffer(self._buffer)


class _FetchedBatches:
    """Replaces `MemoryRecords` in the fetcher, and keeps the fetched bytes so that they can be parsed again."""

    def __init__(self, data: bytes) -> None:
        self._data, records = data, MemoryRecords(data)
        self.has_next, self.next_batch, self.size_in_bytes = records.has_next, records.next_batch, records.size_in_bytes

    def switch_to_lenient_parser(self, next_offset: int) -> None:
        """Continue with `_LenientBatch` from the batch that contains `next_offset`."""
        batches = deque(batch for batch in self._split_batches() if batch.next_offset > next_offset)
        self.has_next, self.next_batch = batches.__len__, batches.popleft

    def _split_batches(self) -> Iterator[_LenientBatch]:
        start = 0
        while start + _BATCH_PREFIX.size <= len(self._data):
            length, format_version = _BATCH_PREFIX.unpack_from(self._data, start)
            end = start + _LOG_OVERHEAD_BYTES + length
            # A fetch may end in a partial batch. Formats before 2 have no headers, and precede the batch that failed.
            if end <= len(self._data) and format_version >= 2:
                yield _LenientBatch(self._data[start:end])
            start = end


def _convert_record_unless_raw(self: fetcher.PartitionRecords, topic_partition: TopicPartition, record: Any) -> Any:
    """A raw record lacks only `topic` and `partition`, and costs half as much as a ConsumerRecord."""
    is_raw = self._key_deserializer is _RAW_RECORDS
    return record if is_raw else _original_consumer_record(self, topic_partition, record)


def _send_if_open(self: AIOKafkaConnection, *args: Any, **kwargs: Any) -> Any:
    """uvloop rejects a write to a closed socket with a RuntimeError, which aiokafka would not retry."""
    if self._writer and self._writer.is_closing():
        self.close(CloseReason.CONNECTION_BROKEN)
    return _original_send(self, *args, **kwargs)


def _close_immediately(self: AIOKafkaConnection, *args: Any, **kwargs: Any) -> Any:
    """uvloop would wait for the broker's TLS close_notify, which never arrives if a request was in flight."""
    if self._writer:
        self._writer.transport.abort()
    return _original_close(self, *args, **kwargs)


class _Uuid:
    encode = bytes

    @staticmethod
    def decode(data: BytesIO) -> bytes:
        return data.read(16)


# From Metadata version 9 on, every structure ends in tagged fields, which are ignored here.
_TaggedSchema, _TaggedArray = partial(Schema, tagged_fields=()), partial(CompactArray, tagged_fields=())
_STRING, _COMPACT_STRING, _NODE_IDS = String("utf-8"), CompactString("utf-8"), CompactArray(Int32)
_BROKERS = _TaggedArray(("node_id", Int32), ("host", _COMPACT_STRING), ("port", Int32), ("rack", _COMPACT_STRING))
_PARTITIONS = _TaggedArray(
    *(("error_code", Int16), ("partition", Int32), ("leader", Int32), ("leader_epoch", Int32)),
    *(("replicas", _NODE_IDS), ("isr", _NODE_IDS), ("offline_replicas", _NODE_IDS)),
)
_TOPICS = _TaggedArray(
    *(("error_code", Int16), ("topic", _COMPACT_STRING), ("topic_id", _Uuid), ("is_internal", Boolean)),
    *(("partitions", _PARTITIONS), ("operations", Int32)),
)
_CONFIG_CHANGES = Array(("name", _STRING), ("operation", Int8), ("value", _STRING))


class _MetadataResponseV10(Response):
    API_KEY, API_VERSION = 3, 10
    SCHEMA = _TaggedSchema(
        *(("throttle_time_ms", Int32), ("brokers", _BROKERS), ("cluster_id", _COMPACT_STRING)),
        *(("controller_id", Int32), ("topics", _TOPICS), ("operations", Int32)),
    )


class _MetadataRequestV10(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 3, 10, _MetadataResponseV10
    SCHEMA = _TaggedSchema(
        ("topics", _TaggedArray(("topic_id", _Uuid), ("topic", _COMPACT_STRING))),
        *(("create", Boolean), ("cluster_operations", Boolean), ("topic_operations", Boolean)),
    )


class TopicMetadataRequest(Request[MetadataRequest_v4 | _MetadataRequestV10]):
    """A Metadata request that never creates a topic. Topic ids need version 10, and aiokafka stops at version 5."""

    API_KEY = 3

    def __init__(self, topics: Sequence[str]) -> None:
        self._topics = list(topics)

    def build(self, request_class: Any) -> Any:
        if request_class is _MetadataRequestV10:
            return request_class([(bytes(16), topic) for topic in self._topics], False, False, False)
        return request_class(self._topics, False)


class _IncrementalAlterConfigsResponseV0(AlterConfigsResponse_v0):
    API_KEY = 44


class _IncrementalAlterConfigsRequestV0(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE = 44, 0, _IncrementalAlterConfigsResponseV0
    SCHEMA = Schema(
        ("resources", Array(("resource_type", Int8), ("resource_name", _STRING), ("configs", _CONFIG_CHANGES))),
        ("validate_only", Boolean),
    )


class IncrementalAlterConfigsRequest(Request[_IncrementalAlterConfigsRequestV0]):
    """Sets `configs` on `topic`. aiokafka has only AlterConfigs, which resets every config that the request omits."""

    API_KEY = 44

    def __init__(self, topic: str, configs: Mapping[str, str]) -> None:
        self._resource = _TOPIC_RESOURCE_TYPE, topic, [(name, _SET_OPERATION, value) for name, value in configs.items()]

    def build(self, request_class: Any) -> Any:
        return request_class([self._resource], False)


def build_describe_configs_request(topics: Iterable[str]) -> DescribeConfigsRequest:
    return DescribeConfigsRequest([(_TOPIC_RESOURCE_TYPE, topic, None) for topic in topics])


def parse_broker_addresses(brokers: str) -> list[tuple[str, int]]:
    return [(host, port) for host, port, _ in collect_hosts(brokers)]


async def probe_broker(host: str, port: int, timeout_seconds: float, options: Mapping[str, Any]) -> None:
    """Connect and send one request. Unlike a client's bootstrap, this raises the cause of a failure."""
    with closing(await create_conn(host, port, request_timeout_ms=timeout_seconds * 1000, **options)) as connection:
        await connection.send(MetadataRequest([]))


def limit_request_size(producer: AIOKafkaProducer) -> None:
    """Make `producer` defer the batches that would take a request to one broker above MAX_REQUEST_BYTES.

    `max_request_size` limits only records. A deferred batch follows the request in flight, so it keeps its order.
    """
    accumulator = producer._message_accumulator
    drain_all = accumulator.drain_by_nodes

    def drain_within_limit(ignore_nodes: Set[int], muted_partitions: Set[TopicPartition] = frozenset()) -> Any:
        request_bytes: Counter[int] = Counter()
        deferred_partitions = set()
        for partition, batches in accumulator._batches.items():
            if partition not in muted_partitions:
                leader = accumulator._cluster.leader_for_partition(partition)
                batch_bytes = batches[0]._builder.size() + len(partition.topic) + _PARTITION_HEADER_BYTES
                if request_bytes[leader] and request_bytes[leader] + batch_bytes > MAX_REQUEST_BYTES:
                    deferred_partitions.add(partition)
                else:
                    request_bytes[leader] += batch_bytes
        return drain_all(ignore_nodes, muted_partitions | deferred_partitions)

    accumulator.drain_by_nodes = drain_within_limit


def build_batch(records: Iterable[tuple[Any, Any, Any]], max_bytes: int, codec: int = NO_COMPRESSION) -> Any:
    """Build a batch of the first `records` that fit in `max_bytes`. It always takes one record, of any size."""
    batch = BatchBuilder(max_bytes, codec)
    append = batch._builder.append  # `batch.append` would triple the cost
    timestamp_ms, record_count = int(time.time() * 1000), 0
    for key, value, headers in records:
        if append(record_count, timestamp_ms, key, value, headers or _NO_HEADERS) is None:
            break
        record_count += 1
    batch._relative_offset = record_count
    return batch


def measure_compressed_size(batch: Any) -> int:
    return len(batch._build())


def rewind_sequence_number(producer: AIOKafkaProducer, topic_partition: TopicPartition, record_count: int) -> None:
    """Reuse the sequence numbers of a rejected batch. aiokafka would leave a gap, which the broker rejects too."""
    producer._txn_manager.increment_sequence_number(topic_partition, -record_count)


async def abort_producer(producer: AIOKafkaProducer) -> None:
    """Close `producer` without flushing it."""
    await producer._sender.close()
    await producer.client.close()


class GroupMember(NamedTuple):
    generation: int
    member_id: str


def configure_group_consumer(
    consumer: AIOKafkaConsumer, fetch_wait_seconds: float, on_metadata_update: Callable[[], object]
) -> None:
    """Make an unstarted `consumer` read committed, raw records. This requires `apply_worker_patches`.

    A fetch from a deleted topic raises nothing. Its only effect is a forced update, which calls `on_metadata_update`.
    """
    consumer._fetch_max_wait_ms = int(fetch_wait_seconds * 1000)
    consumer._isolation_level, consumer._key_deserializer = "read_committed", _RAW_RECORDS
    force_update = consumer._client.force_metadata_update
    consumer._client.force_metadata_update = lambda: on_metadata_update() or force_update()


def open_fetch_context(consumer: AIOKafkaConsumer) -> AbstractContextManager[None]:
    """Outside this context, aiokafka considers `consumer` idle, and eventually leaves the group permanently."""
    return consumer._subscription.fetch_context()


async def fetch_records(
    consumer: AIOKafkaConsumer, timeout_seconds: float, max_records: int, partitions: Set[TopicPartition] = frozenset()
) -> dict[Any, list[Any]]:
    """Fetch as `getmany` does, inside the caller's `open_fetch_context`. Empty `partitions` means all."""
    return await consumer._fetcher.fetched_records(partitions, timeout_seconds, max_records)


def get_fetch_position(consumer: AIOKafkaConsumer, topic_partition: TopicPartition) -> int | None:
    """Return the next offset to fetch from an assigned partition, or None while it is unknown. It never waits."""
    state = consumer._subscription.subscription.assignment.state_value(topic_partition)
    return state.position if state.has_valid_position else None


def has_unfetched_records(consumer: AIOKafkaConsumer, topic_partition: TopicPartition) -> bool:
    """Return whether committed records follow the fetch position. It is True until the broker's first response."""
    position, end_offset = get_fetch_position(consumer, topic_partition), consumer.last_stable_offset(topic_partition)
    return position is None or end_offset is None or position < end_offset


def request_earliest_offset(consumer: AIOKafkaConsumer, topic_partition: TopicPartition) -> None:
    """Seek as `seek_to_beginning` does, without waiting for the broker."""
    reset = consumer._fetcher.request_offset_reset([topic_partition], fetcher.OffsetResetStrategy.EARLIEST)
    reset.add_done_callback(lambda future: future.cancelled() or future.exception())


def set_auto_offset_reset(consumer: AIOKafkaConsumer, policy: str) -> None:
    """Change `auto_offset_reset` on a running consumer, to "earliest" or to "none", which raises."""
    consumer._fetcher._default_reset_strategy = fetcher.OffsetResetStrategy.from_str(policy)


def get_group_member(consumer: AIOKafkaConsumer) -> GroupMember:
    return GroupMember(consumer._coordinator.generation, consumer._coordinator.member_id)


def is_rejoin_needed(consumer: AIOKafkaConsumer) -> bool:
    return consumer._coordinator._rejoin_needed_fut.done()


def request_rejoin(consumer: AIOKafkaConsumer) -> None:
    consumer._coordinator.request_rejoin()


def raise_group_error(consumer: AIOKafkaConsumer) -> None:
    """Raise a fatal group error, if any. aiokafka only stores it, which would leave the worker alive and idle."""
    if consumer._coordinator is not None:
        consumer._coordinator.check_errors()


async def send_heartbeat(consumer: AIOKafkaConsumer) -> bool:
    await consumer._coordinator.ensure_coordinator_known()
    return await consumer._coordinator._do_heartbeat()


async def fetch_committed_offsets(consumer: AIOKafkaConsumer, topic_partitions: Iterable[TopicPartition]) -> Commits:
    return await consumer._coordinator.fetch_committed_offsets(topic_partitions)


async def commit_as_member(consumer: AIOKafkaConsumer, member: GroupMember, offsets: Commits) -> bool:
    """Commit `offsets` as the `member` that read them, so that the group rejects them once it has a successor.

    aiokafka would commit as the current member, or as no member, which an empty group accepts.
    Return False if the commit failed with a retriable error or because the partitions have moved.
    """
    coordinator = consumer._coordinator
    topics = [(topic, [(partition, *offset)]) for (topic, partition), offset in offsets.items()]
    request = OffsetCommitRequest(coordinator.group_id, *member, OffsetCommitRequest.DEFAULT_RETENTION_TIME, topics)
    await coordinator.ensure_coordinator_known()
    try:
        response = await coordinator._send_req(request)
    except errors.KafkaError:
        return False
    error_classes = [errors.for_code(code) for _, partitions in response.topics for _, code in partitions if code]
    for error_class in error_classes:
        if not error_class.retriable and error_class not in _STALE_MEMBER_ERRORS:
            raise error_class(coordinator.group_id)
    return not error_classes

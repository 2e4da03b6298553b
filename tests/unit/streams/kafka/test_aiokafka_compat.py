"""The aiokafka overrides that need no broker."""

import re
import runpy
import struct
from pathlib import Path

import aiokafka.client
import pytest
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.abc import AbstractTokenProvider
from aiokafka.conn import OAuthAuthenticator
from aiokafka.consumer import fetcher
from aiokafka.protocol.metadata import MetadataRequest_v4
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.util import calc_crc32c

import nextpick
from nextpick.streams.kafka import aiokafka_compat
from nextpick.streams.kafka.oauth import Token, TokenProvider
from tests.support.aiokafka_patches import WORKER_PATCH_TARGETS, apply_worker_patches_temporarily

TRANSACTIONAL_CONTROL_ATTRIBUTES = 0x30
CLIENT_PATCH_TARGETS = (
    (OAuthAuthenticator, "step"),
    (fetcher, "MemoryRecords"),
    (fetcher.PartitionRecords, "_contains_abort_marker"),
    (fetcher.PartitionRecords, "__next__"),
)


@pytest.fixture(autouse=True)
def worker_patches(monkeypatch):
    apply_worker_patches_temporarily(monkeypatch)


def build_data_batch(offset, value):
    builder = DefaultRecordBatchBuilder(2, 0, 0, -1, -1, -1, 1000)
    builder.append(0, 1, None, value, [])
    return offset.to_bytes(8) + bytes(builder.build())[8:]


def build_empty_control_batch(offset):
    """Build what compaction leaves of a transaction marker that holds a producer's last sequence number."""
    body = struct.pack(">hiqqqhii", TRANSACTIONAL_CONTROL_ATTRIBUTES, 0, -1, 1, 7, 0, -1, 0)
    return struct.pack(">qiibI", offset, len(body) + 9, 0, 2, calc_crc32c(body)) + body


def parse_records(data, key_deserializer=None, value_deserializer=None):
    partition, batches = TopicPartition("items", 0), fetcher.MemoryRecords(data)
    deserializers = key_deserializer, value_deserializer
    return list(fetcher.PartitionRecords(partition, batches, [], 0, *deserializers, True, fetcher.READ_COMMITTED))


def test_import_applies_no_patch():
    targets = *CLIENT_PATCH_TARGETS, *WORKER_PATCH_TARGETS
    expected = [getattr(owner, name) for owner, name in targets]
    runpy.run_path(aiokafka_compat.__file__)
    assert [getattr(owner, name) for owner, name in targets] == expected


def test_no_other_module_imports_aiokafka_internals():
    pattern = re.compile(r"^\s*(from|import) aiokafka\.(client|conn|consumer|producer|protocol|record)\b", re.MULTILINE)
    paths = Path(nextpick.__file__).parent.rglob("*.py", recurse_symlinks=True)
    assert [path.name for path in paths if pattern.search(path.read_text())] == ["aiokafka_compat.py"]


def test_empty_control_batch_is_skipped():
    records = parse_records(
        build_data_batch(0, b"before") + build_empty_control_batch(1) + build_data_batch(2, b"after")
    )
    assert [(record.offset, record.value) for record in records] == [(0, b"before"), (2, b"after")]


def test_unicode_error_of_user_deserializer_propagates():
    with pytest.raises(UnicodeDecodeError):
        parse_records(build_data_batch(0, b"\xff"), value_deserializer=bytes.decode)


async def test_only_group_consumer_gets_raw_records():
    consumer, data = AIOKafkaConsumer(), build_data_batch(3, b"value")
    aiokafka_compat.configure_group_consumer(consumer, 0.1, lambda: None)
    [raw_record], [converted_record] = parse_records(data, consumer._key_deserializer), parse_records(data)
    await consumer.stop()
    assert not isinstance(raw_record, ConsumerRecord) and isinstance(converted_record, ConsumerRecord)
    assert (raw_record.offset, raw_record.value) == (converted_record.offset, converted_record.value) == (3, b"value")


def test_client_metadata_request_disables_topic_creation():
    assert aiokafka.client.MetadataRequest(["deleted"]).build(MetadataRequest_v4).allow_auto_topic_creation is False


async def test_oauth_error_challenge_is_acknowledged():
    authenticator = OAuthAuthenticator(sasl_oauth_token_provider=TokenProvider(lambda: Token("token", 60), {}))
    assert await authenticator.step(None) == (b"n,,\x01auth=Bearer token\x01\x01", True)
    assert await authenticator.step(b'{"status":"invalid_token"}') == (b"\x01", True)


async def test_oauth_patch_ignores_other_token_providers():
    class ApplicationTokenProvider(AbstractTokenProvider):
        async def token(self):
            return "token"

    authenticator = OAuthAuthenticator(sasl_oauth_token_provider=ApplicationTokenProvider())
    await authenticator.step(None)
    assert await authenticator.step(b'{"status":"invalid_token"}') is None


@pytest.mark.parametrize(("max_bytes", "expected_count"), [(10, 1), (350, 2), (10_000, 5)])
def test_batch_takes_records_that_fit_and_at_least_one(max_bytes, expected_count):
    batch = aiokafka_compat.build_batch([(None, b"x" * 100, None)] * 5, max_bytes)
    assert batch.record_count() == expected_count

"""Applies the worker's aiokafka patches to one test."""

import aiokafka.client
from aiokafka.conn import AIOKafkaConnection
from aiokafka.consumer.fetcher import PartitionRecords

from nextpick.streams.kafka.aiokafka_compat import apply_worker_patches

WORKER_PATCH_TARGETS = (
    (PartitionRecords, "_consumer_record"),
    (AIOKafkaConnection, "send"),
    (AIOKafkaConnection, "close"),
    (aiokafka.client, "MetadataRequest"),
)


def apply_worker_patches_temporarily(monkeypatch):
    for owner, name in WORKER_PATCH_TARGETS:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # records the value to restore
    apply_worker_patches()

"""The Kafka header with which `send` marks an event that had no timestamp in its file.

A live event without a timestamp happened when Kafka received it. An undated event from a file may be of any age,
so every erasure of its user applies to it, whatever the erasure's cutoff.
"""

from aiokafka import ConsumerRecord

UNDATED_HEADER = ("nextpick-undated", b"1")


def is_undated(record: ConsumerRecord) -> bool:
    """Return whether `record` has `UNDATED_HEADER`."""
    return UNDATED_HEADER in record.headers

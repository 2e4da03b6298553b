"""Brings the stored events and impressions up to date with Kafka."""

from typing import NamedTuple

from nextpick.config.settings import Settings
from nextpick.storage.history import History
from nextpick.storage.impressions import ImpressionHistory
from nextpick.streams.ingest.history_sink import copy_to_history, copy_topic
from nextpick.streams.ingest.impression_batches import ImpressionReader
from nextpick.streams.kafka.impression_writer import ImpressionTopic, recover_impressions
from nextpick.utils.threads import run_in_thread


class CopyResult(NamedTuple):
    event_count: int
    impression_count: int


async def update_history(history: History, settings: Settings, *, reread_ignored: bool = True) -> CopyResult:
    """Copy both topics up to their current end offsets. `reread_ignored` is that of `copy_to_history`.

    Any number of processes may call this at once: each batch is committed together with its offsets, by only one.
    """
    # Events are first, so that the impression that a copied click names is copied too.
    event_count = await copy_to_history(history, settings, reread_ignored=reread_ignored)
    if not (topic := await ImpressionTopic.describe(settings)):
        return CopyResult(event_count, 0)
    await recover_impressions(settings, topic)
    impressions = ImpressionHistory(history.store)
    impression_count = await copy_topic(impressions, ImpressionReader(settings), settings)
    # `scan_impressions` opens every part at once, and there may be no trainer to merge them.
    await run_in_thread(impressions.merge_parts)
    return CopyResult(event_count, impression_count)

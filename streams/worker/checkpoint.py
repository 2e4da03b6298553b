"""Makes processed records durable, in the order that lets a worker crash at any step."""

from aiokafka import TopicPartition

from nextpick.streams.kafka.consumers import Offsets
from nextpick.streams.kafka.producer import BufferedProducer
from nextpick.streams.worker.batch_sizer import RecordBatch
from nextpick.streams.worker.session_table import SessionTable


class Checkpointer:
    def __init__(self, changelog_topic: str, session_table: SessionTable, producer: BufferedProducer) -> None:
        self._changelog_topic, self._session_table, self._producer = changelog_topic, session_table, producer
        self._processed_offsets: Offsets = {}
        self._invalidation_count = 0  # of the session table, when `_processed_offsets` was last taken

    def mark_processed(self, batch: RecordBatch) -> None:
        for topic_partition, records in batch.items():
            self._processed_offsets[topic_partition] = records[-1].offset + 1

    async def write_checkpoint(self) -> Offsets:
        """Make what has been processed durable, and return the offsets that may then be committed."""
        # There is no await between taking the offsets and the changes, so both describe the same batches. A rebalance
        # may replace a partition's state during the awaits below, so each change keeps the state that it came from.
        offsets, self._processed_offsets = self._processed_offsets, {}
        table, producer = self._session_table, self._producer
        if not table.is_valid or self._invalidation_count != table.invalidation_count:
            offsets, self._invalidation_count = {}, table.invalidation_count  # their changes may have been discarded
        if not table.is_valid:
            return offsets
        table.apply_erasures()
        changes = [
            (TopicPartition(self._changelog_topic, partition), state, records)
            for partition, state in table.partitions.items()
            if (records := table.create_checkpoint(partition))
        ]
        # 1. Outputs. A crash before this step ends replays the events, which are answered again.
        await producer.flush()
        # 2. Sessions. A crash after this step replays events that were answered, and they are skipped.
        for topic_partition, _, records in changes:
            producer.enqueue_records(topic_partition.topic, topic_partition.partition, records)
        await producer.flush()
        # 3. Local files, which must never be ahead of the changelog.
        for topic_partition, state, records in changes:
            state.acknowledge_checkpoint(records, producer.written_offsets[topic_partition])
        return offsets

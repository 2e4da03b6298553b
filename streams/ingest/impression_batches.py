"""Decodes the impressions topic for the history. Its invalid records become dead letters."""

import logging

from aiokafka import ConsumerRecord, TopicPartition
from aiokafka.errors import KafkaError
from msgspec.structs import astuple

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent
from nextpick.records.impressions import Exposure, decode_impression
from nextpick.storage.impressions import IMPRESSION_FRAME_SCHEMA
from nextpick.streams.ingest.history_batches import BatchReader, Row
from nextpick.streams.kafka.connections import open_producer
from nextpick.streams.kafka.producer import BufferedProducer, ProducerRecord
from nextpick.streams.kafka.topics import Topics
from nextpick.streams.worker.dead_letters import build_dead_letter, truncate_dead_letter

log = logging.getLogger(__name__)

_NO_EXPOSURE = (None,) * len(Exposure.__struct_fields__)


class ImpressionReader(BatchReader):
    frame_schema = IMPRESSION_FRAME_SCHEMA
    decoder_id = "impressions"  # No setting affects the decoding, so no range is read twice.
    max_row_count = 100_000  # Each row has a list of item ids, which are Python strings until the batch ends.

    def __init__(self, settings: Settings) -> None:
        topics = Topics.from_settings(settings)
        self._settings, self.topic, self._dead_letter_topic = settings, topics.impressions, topics.dead_letters
        self.unreadable_advice = f"See {topics.dead_letters}."
        self._dead_letters: list[ProducerRecord] = []

    def decode_rows(self, record: ConsumerRecord, arrival_time: float) -> tuple[list[Row], bool]:
        try:
            *fields, exposure = astuple(decode_impression(record.value, arrival_time))
        except BadEvent as error:
            topic_partition = TopicPartition(record.topic, record.partition)
            self._dead_letters.append(build_dead_letter(topic_partition, record, str(error)))
            raise
        return [(*fields, *(astuple(exposure) if exposure else _NO_EXPOSURE))], False

    async def finish_fetch(self) -> None:
        """Publish the dead letters before their offsets are committed. A failure must not block the valid records."""
        if not (dead_letters := self._dead_letters):
            return
        self._dead_letters = []
        try:
            async with open_producer(self._settings) as kafka_producer:
                producer = BufferedProducer(kafka_producer, lambda _, record: truncate_dead_letter(record))
                async with producer.run_in_background():
                    producer.enqueue_records(self._dead_letter_topic, 0, dead_letters)
        except (NextpickError, KafkaError) as error:
            log.error("Could not write %d records to %s: %s", len(dead_letters), self._dead_letter_topic, error)

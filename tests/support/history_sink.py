"""Runs the copy from Kafka to the history in the test's process."""

from confluent_kafka.admin import AdminClient, NewTopic

from nextpick.config.settings import Settings
from nextpick.records.mapping import EventMapping
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.ingest.history_sink import copy_to_history

SKU_MAPPING = EventMapping(fields={"item_id": "sku"})


def create_events_topic(deployment):
    """Create only the events topic, with one partition."""
    admin = AdminClient({"bootstrap.servers": deployment.brokers})
    admin.create_topics([NewTopic(topic := f"{deployment.prefix}.events", 1)])[topic].result(60)


def make_settings(deployment, **overrides):
    return Settings(brokers=deployment.brokers, prefix=deployment.prefix, store=deployment.store, **overrides)


async def copy_events(deployment, **overrides):
    """Copy with the settings `overrides`, and return the refreshed history."""
    history = History(ObjectStore(deployment.store))
    await copy_to_history(history, make_settings(deployment, **overrides))
    history.refresh()
    return history


def get_item_ids(history):
    """Return the sorted item ids with duplicates, so that a record that was copied twice is detected."""
    return sorted(history.read_stored_events()["item_id"])

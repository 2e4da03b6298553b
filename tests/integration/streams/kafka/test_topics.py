"""Creating topics and correcting the configs of existing ones, on real Apache Kafka."""

import pytest
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from nextpick.config.settings import Settings
from nextpick.errors import NextpickError
from nextpick.streams.kafka.topics import ensure_topics
from tests.support.deployment import wait_until

SEVEN_DAYS_MS = "604800000"


@pytest.fixture
def admin(brokers):
    return AdminClient({"bootstrap.servers": brokers})


def create_topic(admin, topic, configs, partition_count=1):
    admin.create_topics([NewTopic(topic, partition_count, config=configs)])[topic].result()
    wait_until(lambda: topic in admin.list_topics(timeout=30).topics)


def get_configs(admin, topic):
    [future] = admin.describe_configs([ConfigResource("topic", topic)]).values()
    return {name: entry.value for name, entry in future.result().items()}


@pytest.mark.parametrize(
    ("suffix", "initial_configs", "expected_configs"),
    [
        ("items", {}, {"cleanup.policy": "compact", "delete.retention.ms": "60566400000"}),
        ("users", {"cleanup.policy": "compact"}, {"max.compaction.lag.ms": SEVEN_DAYS_MS}),
        ("sessions", {}, {"cleanup.policy": "compact", "max.compaction.lag.ms": SEVEN_DAYS_MS}),
        ("withdrawn", {"cleanup.policy": "compact,delete"}, {"cleanup.policy": "compact"}),
        ("withheld", {}, {"cleanup.policy": "compact", "max.compaction.lag.ms": SEVEN_DAYS_MS}),
        ("counts", {"cleanup.policy": "compact"}, {"cleanup.policy": "delete"}),
        ("forwarded", {"cleanup.policy": "compact"}, {"cleanup.policy": "delete"}),
        ("recommendations", {"max.message.bytes": "1000"}, {"max.message.bytes": "1000000"}),
    ],
)
async def test_existing_topic_is_corrected(deployment, admin, suffix, initial_configs, expected_configs):
    topic = f"{deployment.prefix}.{suffix}"
    create_topic(admin, topic, initial_configs | {"segment.ms": "12345678"})
    await ensure_topics(Settings(brokers=deployment.brokers, prefix=deployment.prefix))
    wait_until(lambda: expected_configs.items() <= get_configs(admin, topic).items(), timeout_seconds=10)
    assert get_configs(admin, topic)["segment.ms"] == "12345678"


async def test_configs_that_satisfy_the_requirements_are_unchanged(deployment, admin):
    configs_by_topic = {
        f"{deployment.prefix}.items": {"cleanup.policy": "compact", "delete.retention.ms": "3155760000000"},
        f"{deployment.prefix}.users": {"cleanup.policy": "compact", "max.compaction.lag.ms": "3600000"},
        f"{deployment.prefix}-external": {"max.message.bytes": "1000"},
    }
    for topic, configs in configs_by_topic.items():
        create_topic(admin, topic, configs)
    await ensure_topics(
        Settings(brokers=deployment.brokers, prefix=deployment.prefix, events_topic=f"{deployment.prefix}-external")
    )
    for topic, configs in configs_by_topic.items():
        assert configs.items() <= get_configs(admin, topic).items()


async def test_new_topics_with_personal_data_have_a_compaction_deadline(deployment, admin):
    await ensure_topics(Settings(brokers=deployment.brokers, prefix=deployment.prefix))
    for suffix in "users", "sessions":
        assert get_configs(admin, f"{deployment.prefix}.{suffix}")["max.compaction.lag.ms"] == SEVEN_DAYS_MS


async def test_replication_factor_above_the_broker_count_is_reported(deployment):
    with pytest.raises(NextpickError, match=r"InvalidReplicationFactor.*Set replication_factor.* 2 was requested"):
        await ensure_topics(Settings(brokers=deployment.brokers, prefix=deployment.prefix, replication_factor=2))

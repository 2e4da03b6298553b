"""Reading a bounded tail of a topic, on real Apache Kafka."""

from contextlib import aclosing

import pytest

from nextpick.config.settings import Settings
from nextpick.streams.kafka.consumers import TailLimits, follow_tail
from nextpick.streams.kafka.topics import Topics, ensure_topics


def produce_numbers(deployment, numbers):
    producer = deployment.create_producer()
    for number in numbers:
        producer.produce(f"{deployment.prefix}.counts", b"%010d" % number)
    assert producer.flush(60) == 0


@pytest.mark.parametrize(
    ("record_count", "limits", "expected_count"),
    [
        (0, TailLimits(5000, 50_000, 60), 0),
        (2500, TailLimits(5000, 50_000, 60), 2500),
        (2500, TailLimits(1200, 50_000, 60), 1200),
        (2500, TailLimits(5000, 13_000, 60), 1300),
        (2500, TailLimits(5000, 50_000, 0), 1000),
    ],
)
async def test_tail_is_bounded_and_followed_without_gap(deployment, record_count, limits, expected_count):
    await ensure_topics(settings := Settings(brokers=deployment.brokers, prefix=deployment.prefix, partitions=1))
    produce_numbers(deployment, range(record_count))
    async with aclosing(follow_tail(settings, Topics.from_settings(settings).counts, limits)) as fetches:
        tail = await anext(fetches)
        produce_numbers(deployment, [record_count])
        while not (later_records := await anext(fetches)):
            pass
    assert [int(record.value) for record in tail] == list(range(record_count - expected_count, record_count))
    assert [int(record.value) for record in later_records] == [record_count]

"""The lower bound on latency: aiokafka copies each record to the output topic, with no state and no model."""

import sys

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer


async def main(brokers: str, prefix: str, store_url: str) -> None:
    consumer_options = {"group_id": prefix, "auto_offset_reset": "earliest"}
    async with (
        AIOKafkaConsumer(f"{prefix}.events", bootstrap_servers=brokers, **consumer_options) as consumer,
        AIOKafkaProducer(bootstrap_servers=brokers, enable_idempotence=True) as producer,
    ):
        print("Worker ready", flush=True)
        while True:
            for source, records in (await consumer.getmany(timeout_ms=1000)).items():
                for record in records:
                    await producer.send(f"{prefix}.recommendations", record.value, record.key, source.partition)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))

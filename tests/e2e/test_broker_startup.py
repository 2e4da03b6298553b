"""Commands wait for a broker that is starting."""

import asyncio

import pytest

from nextpick.config.settings import Duration, Settings
from nextpick.streams.kafka.connections import BrokerUnavailableError, open_client
from nextpick.streams.kafka.startup_marker import is_broker_starting, mark_broker_starting
from nextpick.utils.processes import find_free_port
from tests.support.deployment import Deployment, wait_until


async def count_brokers(port, timeout_seconds):
    async with open_client(Settings(brokers=f"127.0.0.1:{port}", broker_timeout=Duration(timeout_seconds))) as client:
        return len(client.cluster.brokers())


async def test_connection_waits_for_nextpick_broker_to_start(tmp_path):
    port = find_free_port()
    with Deployment(f"127.0.0.1:{port}", tmp_path) as deployment:
        early_connection = asyncio.create_task(count_brokers(port, timeout_seconds=120))
        await asyncio.sleep(0.5)
        deployment.start_command("broker", "--port", port)
        wait_until(lambda: is_broker_starting("127.0.0.1", port))
        # The JVM needs far longer than this timeout, so only the startup marker keeps this connection waiting.
        assert await count_brokers(port, timeout_seconds=0.3) == 1
        assert await early_connection == 1


async def test_wait_ends_after_the_broker_fails_to_start():
    port = find_free_port()
    with mark_broker_starting(port):
        connection = asyncio.create_task(count_brokers(port, timeout_seconds=0.1))
        await asyncio.sleep(0.6)
        assert not connection.done()
    with pytest.raises(BrokerUnavailableError, match="No Kafka broker answers"):
        await asyncio.wait_for(connection, 30)

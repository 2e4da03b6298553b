"""The addresses on which a worker listens."""

import asyncio
import socket

import pytest

from nextpick.streams.http.listener import Listener
from nextpick.utils.processes import find_free_port


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "::"])
async def test_listener_accepts_connections(host):
    class GreetingProtocol(asyncio.Protocol):
        def connection_made(self, transport):
            transport.write(b"connected")
            transport.close()

    port = find_free_port()
    async with Listener().accept_connections(host, port, GreetingProtocol):
        for client_host in ["127.0.0.1", "::1"] if host == "::" and has_ipv6_loopback() else ["127.0.0.1"]:
            reader, writer = await asyncio.open_connection(client_host, port)
            assert await reader.read() == b"connected"
            writer.close()


async def test_listener_reports_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as server, pytest.raises(OSError, match="in use"):
        async with Listener().accept_connections(*server.getsockname(), asyncio.Protocol):
            pass

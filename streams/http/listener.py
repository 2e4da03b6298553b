"""Accepts HTTP connections, keeps their count below the file descriptor limit, and times them out.

aiohttp's TCPSite has no connection limit. Under uvloop it also accepts only one connection in each loop turn, so a
health probe would wait for as many turns as there are connections ahead of it in the backlog.
"""

import asyncio
import errno
import resource
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from typing import NamedTuple

from nextpick.streams.http.responses import ApiError

MAX_CONNECTIONS = 10_000
RESERVED_DESCRIPTORS = 256  # for Kafka, the store and requests to other workers
MAX_ACTIVE_FRACTION = 0.75  # of the connection limit; the remainder is evictable, so a probe can always connect
BACKLOG = 4096
ACCEPT_BATCH_SIZE = 128  # connections in each loop turn
ACCEPT_RETRY_SECONDS = 0.02
MIN_EVICTION_AGE_SECONDS = 0.25  # a younger connection may have sent a request that has not been read yet
REQUEST_TIMEOUT_SECONDS = 10  # for the headers of a connection's first request, and for any body
KEEPALIVE_TIMEOUT_SECONDS = 75  # above the 60 s for which common load balancers reuse a connection
SWEEP_INTERVAL_SECONDS = 1


class _IdlePeriod(NamedTuple):
    start_time: float
    timeout_seconds: float


class Listener:
    """A connection is idle while the worker waits for its client, whether to send a request or to read a response."""

    def __init__(self) -> None:
        self._idle: dict[asyncio.Transport, _IdlePeriod] = {}  # oldest first
        self._active_count = 0
        self._connecting: set[asyncio.Task[None]] = set()
        self._max_connections = _get_max_connections()

    @asynccontextmanager
    async def accept_connections(
        self, host: str, port: int, create_protocol: Callable[[], asyncio.Protocol]
    ) -> AsyncIterator[None]:
        """Listen for the duration of the block. Raises `OSError` if the address cannot be bound."""
        _raise_descriptor_limit()
        with ExitStack() as sockets:
            jobs = [self._accept_forever(each, create_protocol) for each in _bind_sockets(host, port, sockets)]
            tasks = list(map(asyncio.create_task, [*jobs, self._close_expired_connections()]))
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    @contextmanager
    def mark_active(self, transport: asyncio.Transport | None, is_probe: bool) -> Iterator[None]:
        """Exempt `transport` from eviction and timeouts for the block, or raise a 429 `ApiError` at the limit."""
        if not is_probe and self._active_count >= self._max_connections * MAX_ACTIVE_FRACTION:
            raise ApiError(f"The worker already has {self._active_count} requests in progress. Retry later.", 429)
        if transport:
            self._idle.pop(transport, None)
        self._active_count += 1
        try:
            yield
        finally:
            self._active_count -= 1

    def mark_idle(self, transport: asyncio.Transport | None, timeout_seconds: float) -> None:
        """Close `transport` after `timeout_seconds`, or earlier if a new connection needs its descriptor."""
        if transport:
            self._idle.pop(transport, None)
            self._idle[transport] = _IdlePeriod(time.monotonic(), timeout_seconds)

    async def _accept_forever(self, server: socket.socket, create_protocol: Callable[[], asyncio.Protocol]) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(server.fileno(), readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(server.fileno())
            readable.clear()
            if not self._accept_batch(server, create_protocol):
                await asyncio.sleep(ACCEPT_RETRY_SECONDS)

    def _accept_batch(self, server: socket.socket, create_protocol: Callable[[], asyncio.Protocol]) -> bool:
        """Accept up to ACCEPT_BATCH_SIZE connections. Return False if no descriptor is available for the next."""
        self._max_connections = _get_max_connections()
        if self._count_connections() + ACCEPT_BATCH_SIZE > self._max_connections:
            self._drop_closed_connections()
        for _ in range(ACCEPT_BATCH_SIZE):
            if self._count_connections() > self._max_connections and not self._evict_oldest_connection():
                return False
            try:
                connection, _ = server.accept()
            except BlockingIOError:
                break
            except ConnectionError:
                continue
            except OSError:  # Something else has used more than RESERVED_DESCRIPTORS, or memory is short.
                self._evict_oldest_connection()
                return False
            task = asyncio.create_task(self._attach_protocol(connection, create_protocol))
            self._connecting.add(task)
            task.add_done_callback(self._connecting.discard)
        return True

    async def _attach_protocol(
        self, connection: socket.socket, create_protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        try:
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(create_protocol, connection)
        except OSError:
            connection.close()
        else:
            self.mark_idle(transport, REQUEST_TIMEOUT_SECONDS)

    def _count_connections(self) -> int:
        return len(self._idle) + self._active_count + len(self._connecting)

    def _evict_oldest_connection(self) -> bool:
        transport = next(iter(self._idle), None)
        if not transport or time.monotonic() - self._idle[transport].start_time < MIN_EVICTION_AGE_SECONDS:
            return False
        self._abort_connection(transport)
        return True

    def _abort_connection(self, transport: asyncio.Transport) -> None:
        del self._idle[transport]
        transport.abort()  # `close` would wait for a client that does not read its response.

    def _drop_closed_connections(self) -> None:
        # A closing transport keeps its descriptor until its write buffer is empty.
        for transport in [each for each in self._idle if each.is_closing() and not each.get_write_buffer_size()]:
            del self._idle[transport]

    async def _close_expired_connections(self) -> None:
        while True:
            await asyncio.sleep(SWEEP_INTERVAL_SECONDS)
            self._drop_closed_connections()
            now = time.monotonic()
            for transport, (start_time, timeout_seconds) in list(self._idle.items()):
                if now - start_time > timeout_seconds:
                    self._abort_connection(transport)


def _get_max_connections() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(MAX_CONNECTIONS, max(soft_limit - RESERVED_DESCRIPTORS, soft_limit // 2))


def _raise_descriptor_limit() -> None:
    """Raise the soft limit, which is often 1,024, to what MAX_CONNECTIONS needs, if the hard limit allows."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        required_limit = min(hard_limit, MAX_CONNECTIONS + RESERVED_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, required_limit), hard_limit))


def _bind_sockets(host: str, port: int, cleanup: ExitStack) -> list[socket.socket]:
    """Listen on each address of `host` that this machine has. The host `::` means all IPv6 and IPv4 addresses."""
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    addresses = dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
    servers, errors = [], []
    for family, _, _, _, address in addresses:
        try:
            server = socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=host == "::")
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise
            errors.append(error)
        else:
            servers.append(cleanup.enter_context(server))
            server.setblocking(False)
    if not servers:
        raise errors[0]
    return servers

"""One worker, limited to 1,024 file descriptors, under bursts of requests and connections on loopback."""

import json
import resource
import select
import socket
from collections import Counter
from contextlib import ExitStack
from http.client import HTTPResponse
from urllib.request import urlopen

import pytest
from yarl import URL

from tests.support.deployment import Deployment, wait_until
from tests.support.synthetic_events import ITEM_COUNT, build_item_metadata

DESCRIPTOR_LIMIT = 1024
BURST_SIZE = 990
BASKET = [f"item-{number}" for number in range(40)]


@pytest.fixture(scope="module")
def deployment(brokers, tmp_path_factory, save_releases, ascending_release):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 4 * DESCRIPTOR_LIMIT), limits[1]))
    with Deployment(brokers, tmp_path_factory.mktemp("load")) as deployment:
        deployment.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        save_releases(deployment.store, ascending_release)
        deployment.run_command("topics")
        deployment.send_items({f"item-{number}": build_item_metadata(number) for number in range(ITEM_COUNT)})
        deployment.server = deployment.start_worker()
        resource.prlimit(deployment.server.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
        yield deployment


@pytest.fixture
def send_bytes(deployment):
    """Return a function that opens a connection, sends its argument and returns the socket."""
    with ExitStack() as connections:

        def send_bytes(data):
            address = "127.0.0.1", URL(deployment.server.url).port
            connection = connections.enter_context(socket.create_connection(address, timeout=60))
            connection.sendall(data)
            return connection

        yield send_bytes


def encode_post(path, value):
    body = json.dumps(value).encode()
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        response.read()
        return response


def count_readable(connections):
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLIN)
    return len(poller.poll(0))


def get_json(deployment, path):
    with urlopen(deployment.server.url + path, timeout=5) as response:
        return json.load(response)


def assert_worker_is_responsive(deployment, session_id):
    """Check the probe, an ordinary request, and the processing of a Kafka event."""
    with urlopen(f"{deployment.server.url}/healthz", timeout=5) as response:
        assert response.status == 200
    deployment.send_events([{"session_id": session_id, "item_id": "item-3"}])
    path = f"/v1/recommendations?session_id={session_id}"
    wait_until(lambda: get_json(deployment, path)["items"][:1] == ["item-4"])


@pytest.mark.parametrize(
    "build_request",
    [
        pytest.param(lambda index: {"items": BASKET, "explain": True}, id="explain"),
        pytest.param(lambda index: {"items": BASKET, "count": 500, "rules": {"pins": [index]}}, id="distinct_rules"),
    ],
)
def test_burst_of_expensive_requests_is_shed(deployment, send_bytes, build_request, request):
    connections = [send_bytes(encode_post("/v1/recommendations", build_request(index))) for index in range(BURST_SIZE)]
    assert_worker_is_responsive(deployment, request.node.name)
    outcomes = Counter((each.status, each.getheader("Retry-After")) for each in map(read_response, connections))
    assert outcomes[200, None] >= 1
    assert outcomes[200, None] + outcomes[429, "1"] == BURST_SIZE


def test_invalid_large_event_post_fails_alone(send_bytes):
    events = [{"session_id": f"bulk-{index}", "item_id": "item-1"} for index in range(1000)]
    bodies = events, [*events[1:], events[0] | {"timestamp": "never"}], events
    connections = [send_bytes(encode_post("/v1/events", body)) for body in bodies]
    assert [read_response(connection).status for connection in connections] == [202, 400, 202]


@pytest.mark.parametrize("data", [b"", encode_post("/v1/events", BASKET)[:-1]], ids=["idle", "incomplete_body"])
def test_connections_beyond_descriptor_limit_evict_oldest(deployment, send_bytes, data, request):
    connections = [send_bytes(data) for _ in range(1050)]
    assert_worker_is_responsive(deployment, request.node.name)
    assert count_readable(connections[:200]) == 200
    assert "Traceback" not in deployment.server.read_output()


def test_incomplete_requests_time_out(send_bytes):
    request = encode_post("/v1/recommendations", {"items": BASKET})
    keep_alive = send_bytes(request)
    assert read_response(keep_alive).status == 200
    silent, incomplete_headers, incomplete_body = map(send_bytes, (b"", request[:20], request[:-1]))
    assert read_response(incomplete_body).status == 408
    assert (silent.recv(1), incomplete_headers.recv(1)) == (b"", b"")
    keep_alive.sendall(request)
    assert read_response(keep_alive).status == 200

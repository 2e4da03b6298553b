"""A loopback proxy that enforces Confluent Cloud's topic limits in front of a real broker.

A broker-side create-topic policy is a Java class, and the tests have no Java compiler.
"""

import socket
import struct
import threading
from contextlib import contextmanager, suppress
from io import BytesIO
from socketserver import StreamRequestHandler, ThreadingTCPServer

from aiokafka.errors import PolicyViolationError
from aiokafka.protocol.admin import CreateTopicsRequest_v3, CreateTopicsResponse_v3

CREATE_TOPICS_API_KEY = 19
# Config name -> (minimum, maximum)
CONFLUENT_CLOUD_LIMITS = {
    "delete.retention.ms": (0, 60_566_400_000),
    "max.message.bytes": (0, 8_388_608),
    "max.compaction.lag.ms": (604_800_000, 2**63),
    "segment.ms": (600_000, 2**63),
}


def read_frame(stream):
    size_bytes = stream.read(4)
    if len(size_bytes) < 4:
        raise ConnectionResetError
    return stream.read(int.from_bytes(size_bytes))


def add_size_prefix(frame):
    return len(frame).to_bytes(4) + frame


def build_policy_response(request, limits):
    """Return a PolicyViolation response if `request` creates a topic outside `limits`, and otherwise None."""
    api_key, api_version, correlation_id, client_id_length = struct.unpack_from(">hhih", request)
    if api_key != CREATE_TOPICS_API_KEY:
        return None
    assert api_version == CreateTopicsRequest_v3.API_VERSION
    topics, *_ = CreateTopicsRequest_v3.SCHEMA.decode(BytesIO(request[10 + client_id_length :]))
    errors = [
        (topic, PolicyViolationError.errno, f"Config property '{name}' with value '{value}' is out of range.")
        for topic, _, _, _, configs in topics
        for name, value in configs
        if name in limits and not limits[name][0] <= int(value) <= limits[name][1]
    ]
    return correlation_id.to_bytes(4) + CreateTopicsResponse_v3.SCHEMA.encode((0, errors)) if errors else None


@contextmanager
def run_policy_proxy(port, broker_port, limits):
    class Handler(StreamRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                socket.create_connection(("127.0.0.1", broker_port)) as broker,
                broker.makefile("rb") as broker_stream,
            ):
                while request := read_frame(self.rfile):
                    if not (response := build_policy_response(request, limits)):
                        broker.sendall(add_size_prefix(request))
                        response = read_frame(broker_stream)
                    self.wfile.write(add_size_prefix(response))

    with ThreadingTCPServer(("127.0.0.1", port), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()

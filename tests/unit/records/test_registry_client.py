"""The registry client, against a mock registry that requires mutual TLS and a password."""

import json
import ssl
from base64 import b64encode
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from typing import NamedTuple

import pytest
import trustme

from nextpick.records.events import BadEvent
from nextpick.records.registry_client import RegistryError
from tests.support.schema_registry import (
    LINE_SCHEMA,
    ORDER,
    ORDER_EVENTS,
    ORDER_SCHEMA,
    encode_framed,
    make_order_decoder,
)

LINES_BY_REFERENCE = {"name": "lines", "type": {"type": "array", "items": "shop.Line"}}
RESPONSES = {
    "/schemas/ids/1": {
        "schema": json.dumps(ORDER_SCHEMA | {"fields": [*ORDER_SCHEMA["fields"][:-1], LINES_BY_REFERENCE]}),
        "references": [{"name": "shop.Line", "subject": "a/line", "version": 3}],
    },
    "/subjects/a%2Fline/versions/3": {"schema": json.dumps(LINE_SCHEMA)},
}


class SecuredRegistry(NamedTuple):
    url: str
    valid_settings: dict[str, str]
    requested_paths: list[str]


@pytest.fixture
def registry(tmp_path):
    requested_paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(path := self.path.partition("?")[0])
            is_authenticated = self.headers["Authorization"] == f"Basic {b64encode(b'shop:hunter2').decode()}"
            self.send_response(401 if not is_authenticated else 200 if path in RESPONSES else 404)
            self.end_headers()
            self.wfile.write(json.dumps(RESPONSES.get(path, {"error_code": 40403})).encode())

    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("127.0.0.1").configure_cert(context)
    ca.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    ca.issue_cert("shop").private_key_and_cert_chain_pem.write_to_path(tmp_path / "shop.pem")
    settings = {"ssl_ca_file": str(tmp_path / "ca.pem"), "ssl_cert_file": str(tmp_path / "shop.pem")}
    settings |= {"registry_username": "shop", "registry_password": "hunter2"}
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield SecuredRegistry(f"https://127.0.0.1:{server.server_port}", settings, requested_paths)
        server.shutdown()


def test_each_schema_and_reference_is_fetched_once(registry):
    decode = make_order_decoder(registry.url, **registry.valid_settings)
    for _ in range(2):
        assert decode(encode_framed(1, ORDER_SCHEMA, ORDER), 0) == ORDER_EVENTS
        with pytest.raises(BadEvent, match="does not have it"):
            decode(encode_framed(2, ORDER_SCHEMA, ORDER), 0)
    # An unknown id is looked up in the topic's context and then in the default context.
    assert registry.requested_paths == [*RESPONSES, "/schemas/ids/2", "/schemas/ids/2"]


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"registry_password": "hunter3"}, "401"),
        ({"ssl_ca_file": ""}, "verify failed"),
        ({"ssl_cert_file": ""}, "failed"),
    ],
)
def test_invalid_credentials_raise_registry_error_without_password(registry, overrides, expected_reason):
    decode = make_order_decoder(registry.url, **registry.valid_settings | overrides)
    with pytest.raises(RegistryError, match=expected_reason) as failure:
        decode(encode_framed(1, ORDER_SCHEMA, ORDER), 0)
    assert "hunter" not in str(failure.value)

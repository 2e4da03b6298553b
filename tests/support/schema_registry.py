"""Avro test records, a mock schema registry, and a real one (Apicurio, which implements Confluent's API)."""

import io
import json
import tarfile
from contextlib import contextmanager
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread
from urllib.parse import parse_qsl, unquote, urlsplit
from urllib.request import Request, urlopen
from uuid import UUID

import fastavro

from nextpick.config.settings import load_settings
from nextpick.demo.local_broker import build_java_command, fetch_jars
from nextpick.records.codecs import make_event_decoder
from nextpick.records.events import Event
from nextpick.utils.processes import find_free_port, run_child_process

APICURIO_ARCHIVE = (
    "be3a1b4358cf0e4a1b11a8a4dca04ea9c25f575fb70a9fc93d3f2df0f8fbbfd8",
    "io/apicurio/apicurio-registry-app/2.3.1.Final/apicurio-registry-app-2.3.1.Final-all.tar.gz",
)


def build_record_schema(name, **field_types):
    fields = [{"name": field_name, "type": field_type} for field_name, field_type in field_types.items()]
    return {"type": "record", "name": name, "fields": fields}


def encode_framed(schema_id, schema, record):
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, schema, record)
    return b"\0" + schema_id.to_bytes(4) + payload.getvalue()


LINE_SCHEMA = build_record_schema("shop.Line", sku="long")
ORDER_SCHEMA = build_record_schema(
    "shop.Order",
    customer=["null", "string"],
    at={"type": "long", "logicalType": "timestamp-millis"},
    rating="double",
    lines={"type": "array", "items": LINE_SCHEMA},
)
ORDER = {"customer": "u", "at": datetime(2027, 1, 2, 10, tzinfo=UTC), "rating": 4, "lines": [{"sku": 1}, {"sku": 2}]}
ORDER_EVENTS = [Event(item_id, "view", 1798884000, user_id="u", rating=4) for item_id in "12"]
ORDER_FIELD_PATHS = {"item_id": "lines[].sku", "user_id": "customer", "timestamp": "at"}

CLICK_SCHEMA = build_record_schema("shop.Click", user_id="string", item_id="string")
CLICK = {"user_id": "u", "item_id": "7"}
CLICK_PAYLOAD = encode_framed(1, CLICK_SCHEMA, CLICK)[5:]
GUID = UUID("5f0c1c0e-7a52-4b6e-9d3a-0123456789ab")
GUID_HEADERS = [("__value_schema_id", b"\1" + GUID.bytes)]


def add_prefix(schema_id, payload=CLICK_PAYLOAD):
    return b"\0" + schema_id.to_bytes(4) + payload


def make_order_decoder(registry_url, **overrides):
    settings = {"format": "avro", "registry_url": registry_url, "mapping": {"fields": ORDER_FIELD_PATHS}}
    return make_event_decoder(load_settings(settings | overrides))


def make_entry(schema, references=(), **fields):
    """Return a registry's response body for `schema`, which references version 1 of each subject in `references`."""
    reference_entries = [{"name": name, "subject": name, "version": 1} for name in references]
    return {"schema": json.dumps(schema), "references": reference_entries, **fields}


class MockRegistry(HTTPServer):
    """Follows Confluent's documented behaviour.

    `schemas` is the default context by id, and `context_schemas` is another context by (id, subject).
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RegistryHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas, self.context_schemas, self.guid_schemas, self.versions = {}, {}, {}, {}
        self.deleted_subjects = set()
        self.forced_response = None

    def get_response(self, segments, query):
        match segments:
            case ["schemas", "ids", schema_id] if int(schema_id) < 2**31:
                entry = self.context_schemas.get((int(schema_id), query.get("subject")))
                entry, error_code = entry or self.schemas.get(int(schema_id)), 40403
            case ["schemas", "guids", guid] if self.guid_schemas is not None:
                entry, error_code = self.guid_schemas.get(UUID(guid)), 40403
            case ["subjects", subject, "versions", _]:
                is_visible = subject not in self.deleted_subjects or query.get("deleted") == "true"
                entry, error_code = self.versions.get(subject) if is_visible else None, 40401
            case _:
                entry, error_code = None, 404
        return (200, entry) if entry else (404, {"error_code": error_code, "message": "Not found"})


class RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        segments = [unquote(segment) for segment in url.path.split("/")[1:]]
        status, body = self.server.forced_response or self.server.get_response(segments, dict(parse_qsl(url.query)))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *arguments):
        """Keep requests out of the test output."""


@contextmanager
def run_mock_registry():
    with MockRegistry() as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def run_apicurio_registry(directory):
    """Run Apicurio in `directory`, and yield the URL of its Confluent-compatible API."""
    with tarfile.open(*fetch_jars(pinned_jars=[APICURIO_ARCHIVE])) as archive:
        archive.extractall(directory, filter="data")
    jars, port = list(directory.glob("*.jar")), find_free_port()
    options = "-XX:TieredStopAtLevel=1", "-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}"
    command = [*build_java_command(jars), *options, "-jar", *jars]
    with run_child_process(command, directory / "registry.log", stop_timeout_seconds=0, cwd=directory) as server:
        server.wait_for_output("Listening on")
        yield f"http://127.0.0.1:{port}/apis/ccompat/v6"


def register_schema(registry_url, schema):
    body = json.dumps({"schema": json.dumps(schema)}).encode()
    request = Request(f"{registry_url}/subjects/{schema['name']}/versions", body, {"Content-Type": "application/json"})
    with urlopen(request) as response:
        return json.load(response)["id"]

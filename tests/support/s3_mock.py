"""A minimal in-memory S3 server on loopback that records requests and injects errors."""

import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
import s3fs

ACCESS_DENIED = "<Code>AccessDenied</Code><Message>Access Denied</Message>"


class MockS3Server(ThreadingHTTPServer):
    """Serves one bucket. `requests` holds an (operation, key) pair for each request received."""

    store_url = "s3://bucket/store"

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.objects = {}
        self.requests = []
        self.denies_deletes = False
        self.conflict_count = 0  # This many further PUT requests are answered with HTTP 409.


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle_request(self):
        url = urlsplit(self.path)
        key = unquote(url.path).removeprefix("/bucket").removeprefix("/")
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        operation = "LIST" if "list-type" in query else self.command
        self.server.requests.append((operation, key))
        match operation:
            case "LIST":
                status, content = self.list_objects(query.get("prefix", ""), query.get("delimiter"))
            case "PUT":
                status, content = self.put_object(key, body)
            case "POST":
                status, content = self.delete_objects(re.findall("<Key>(.*?)</Key>", body.decode()))
            case "DELETE":
                status, content = self.delete_object(key)
            case _:
                status, content = self.get_object(key)
        content = content.encode() if isinstance(content, str) else content
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if operation != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = handle_request

    def get_object(self, key):
        content = self.server.objects.get(key)
        return (404, "<Error><Code>NoSuchKey</Code></Error>") if content is None else (200, content)

    def put_object(self, key, body):
        if self.server.conflict_count:
            self.server.conflict_count -= 1
            return 409, "<Error><Code>ConditionalRequestConflict</Code><Message>Write conflict</Message></Error>"
        if self.headers.get("If-None-Match") and key in self.server.objects:
            return 412, "<Error><Code>PreconditionFailed</Code></Error>"
        self.server.objects[key] = body
        return 200, ""

    def delete_object(self, key):
        if self.server.denies_deletes:
            return 403, f"<Error>{ACCESS_DENIED}</Error>"
        self.server.objects.pop(key, None)
        return 204, ""

    def delete_objects(self, keys):
        """Answer HTTP 200 even when a key is denied, as S3 does."""
        errors = [f"<Error><Key>{key}</Key>{ACCESS_DENIED}</Error>" for key in keys if self.delete_object(key)[0] > 204]
        return 200, f"<DeleteResult>{''.join(errors)}</DeleteResult>"

    def list_objects(self, prefix, delimiter):
        elements = set()
        for key, content in self.server.objects.copy().items():
            if not key.startswith(prefix):
                continue
            directory, separator, _ = key.removeprefix(prefix).partition("/")
            if delimiter and separator:
                elements.add(f"<CommonPrefixes><Prefix>{prefix}{directory}/</Prefix></CommonPrefixes>")
            else:
                elements.add(f"<Contents><Key>{key}</Key><Size>{len(content)}</Size></Contents>")
        listing = f"<KeyCount>{len(elements)}</KeyCount>{''.join(sorted(elements))}"
        return 200, f"<ListBucketResult>{listing}</ListBucketResult>"

    def log_message(self, *arguments):
        """Suppress the access log."""


@contextmanager
def run_mock_s3():
    """Yield a `MockS3Server`, with the environment set so that S3 clients use it with dummy credentials."""
    with MockS3Server() as server, pytest.MonkeyPatch.context() as patch:
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        s3fs.S3FileSystem.clear_instance_cache()  # A cached client keeps the endpoint that it was created with.
        try:
            yield server
        finally:
            s3fs.S3FileSystem.clear_instance_cache()
            server.shutdown()

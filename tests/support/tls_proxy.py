"""A reverse proxy on loopback that terminates TLS, strips a path prefix and rewrites Host, as an ingress does."""

import ssl
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import trustme


@contextmanager
def run_tls_proxy(upstream_url, path_prefix=""):
    """Yield the HTTPS URL that maps to the root of `upstream_url`. Paths outside `path_prefix` get status 404."""

    class Handler(BaseHTTPRequestHandler):
        def handle(self):
            with suppress(OSError):  # a browser opens spare connections, and aborts requests
                super().handle()

        def forward_request(self):
            if not self.path.startswith(f"{path_prefix}/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name.lower() != "host"}
            with closing(HTTPConnection(upstream_url.removeprefix("http://"))) as upstream:
                upstream.request(self.command, self.path.removeprefix(path_prefix), body or None, headers)
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_POST = forward_request

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}{path_prefix}/"
        finally:
            server.shutdown()

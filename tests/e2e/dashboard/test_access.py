"""Who can open the dashboard and call its endpoints."""

from base64 import b64encode
from contextlib import closing
from http.client import HTTPConnection

import pytest

from tests.support.dashboard import TOKEN

BEARER_HEADER = b"bearer " + TOKEN.encode()


def get_status(deployment, path, **headers):
    with closing(HTTPConnection(deployment.url.removeprefix("http://"))) as connection:
        connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        return connection.getresponse().status


def build_basic_header(password):
    return b"Basic " + b64encode(b"name:" + password)


def test_dashboard_paths_require_token(deployment):
    endpoints = "worker", "releases", "report", "dead-letters", "sessions", "items", "visitor"
    for path in "/", "/static/main.js", *(f"/dashboard/{endpoint}" for endpoint in endpoints):
        assert get_status(deployment, path) == 401
        assert get_status(deployment, path, Authorization=build_basic_header(TOKEN.encode())) == 200


def test_probes_need_no_token(deployment):
    assert get_status(deployment, "/healthz") == get_status(deployment, "/readyz") == 200


def test_wrong_credentials_are_unauthorized(deployment):
    token = TOKEN.encode()
    non_utf8_token = token.replace(b"?", b"\xff")
    basic_headers = map(build_basic_header, (token[:-1], b"", non_utf8_token))
    for header in *basic_headers, b"Bearer " + non_utf8_token, b"Basic " + token, b"Other " + token:
        assert get_status(deployment, "/", Authorization=header) == 401


def test_path_outside_static_directory_is_not_found(deployment):
    assert get_status(deployment, "/static/..%2Froutes.py", Authorization=BEARER_HEADER) == 404


@pytest.mark.parametrize(
    ("headers", "expected_status"),
    [
        ({"Origin": "http://other.example", "Sec_Fetch_Site": "cross-site"}, 403),
        ({"Origin": "null"}, 403),
        # Behind a proxy that rewrites Host, only Sec-Fetch-Site identifies a same-origin request.
        ({"Origin": "https://proxy.example", "Sec_Fetch_Site": "same-origin"}, 200),
    ],
)
def test_origin_is_checked_despite_valid_token(deployment, headers, expected_status):
    assert get_status(deployment, "/", Authorization=BEARER_HEADER, **headers) == expected_status

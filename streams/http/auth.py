"""Authorizes a request by its origin and its token."""

import hmac
import re
from base64 import b64decode
from contextlib import suppress

from aiohttp import web

from nextpick.streams.http.addresses import is_loopback
from nextpick.streams.http.responses import ApiError


def authorize_request(request: web.Request, expected_token: str) -> None:
    """Raise a 401 or 403 `ApiError` unless `request` is allowed. An empty `expected_token` allows loopback hosts."""
    # A browser sends stored credentials, or needs none, so a cross-origin page could otherwise forge a request.
    # Behind a proxy that rewrites Host, only the browser's Sec-Fetch-Site identifies a same-origin request.
    origin = request.headers.get("Origin")
    if origin and origin.partition("://")[2] != request.host and request.headers.get("Sec-Fetch-Site") != "same-origin":
        raise ApiError("Cross-origin requests are not allowed. Call the worker from your own server.", 403)
    if not expected_token:
        # This prevents DNS rebinding, in which a page resolves its own host name to 127.0.0.1 and reads sessions.
        if not is_loopback(re.sub(r":\d*$", "", request.host).strip("[]").lower()):
            raise ApiError("Without a token, the worker accepts only the hosts 127.0.0.1 and localhost.", 403)
    elif not hmac.compare_digest(_parse_token(request.headers.get("Authorization", "")), _to_bytes(expected_token)):
        raise ApiError("Send the token as `Authorization: Bearer TOKEN`, or in a browser as the password.", 401)


def _parse_token(authorization_header: str) -> bytes:
    """Return the bearer token or the Basic password, or an empty value if there is neither."""
    scheme, _, credentials = _to_bytes(authorization_header).partition(b" ")
    if scheme.lower() == b"basic":  # a browser opens the dashboard with any user name, and the token as the password
        with suppress(ValueError):
            return b64decode(credentials).partition(b":")[2]
    return credentials.strip() if scheme.lower() == b"bearer" else b""


def _to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")

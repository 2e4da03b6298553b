"""JSON responses and error responses."""

import msgspec
from aiohttp import web

# Each is a separate header: Chromium does not prompt for the password if both are in one.
_AUTHENTICATION_CHALLENGES = 'Basic realm="nextpick", charset="UTF-8"', 'Bearer realm="nextpick"'


class ApiError(Exception):
    """Raised by a handler to respond with `status` and the body {"error": message}."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    def to_response(self) -> web.Response:
        response = build_json_response({"error": str(self)}, self.status)
        if self.status == 401:
            response.headers.extend(("WWW-Authenticate", challenge) for challenge in _AUTHENTICATION_CHALLENGES)
        elif self.status == 429:
            response.headers["Retry-After"] = "1"
        return response


def build_json_response(value: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(value), status=status, content_type="application/json")

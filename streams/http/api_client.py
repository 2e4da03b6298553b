"""Calls a worker's HTTP API, for the Python client."""

from collections.abc import Mapping
from typing import Any

import httpx2
import msgspec

from nextpick.errors import NextpickError, UsageError
from nextpick.serving.requests import RecommendationRequest, RecommendationResponse, build_request

MAX_ERROR_LENGTH = 300
_USAGE_STATUSES = 400, 401, 403, 404, 413


class ApiClient:
    def __init__(self, url: str, token: str, timeout_seconds: float) -> None:
        if not url.startswith(("http://", "https://")) or "@" in url:  # Error messages show it.
            raise UsageError("url must start with http:// or https:// and hold no credentials. Set http_token instead.")
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
        self._url, self._client = url, httpx2.AsyncClient(base_url=url, headers=headers, timeout=timeout_seconds)

    async def aclose(self) -> None:
        await self._client.aclose()

    async def post_request(
        self, path: str, request_type: type[RecommendationRequest], parameters: Mapping[str, Any]
    ) -> RecommendationResponse:
        body = msgspec.json.encode(build_request(parameters, request_type))
        try:
            response = await self._client.post(path, content=body)
        except httpx2.HTTPError as error:
            raise NextpickError(f"The request to the worker at {self._url} failed: {error!r}") from None
        if response.status_code != 200:
            error_type = UsageError if response.status_code in _USAGE_STATUSES else NextpickError
            raise error_type(f"{self._url} returned {response.status_code}: {response.text[:MAX_ERROR_LENGTH]}")
        try:
            return msgspec.json.decode(response.content, type=RecommendationResponse)
        except msgspec.DecodeError as error:
            raise NextpickError(f"The response from {self._url} is not a recommendation: {error}") from None

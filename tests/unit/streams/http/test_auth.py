import pytest
from aiohttp.test_utils import make_mocked_request

from nextpick.streams.http.auth import authorize_request
from nextpick.streams.http.responses import ApiError


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "LOCALHOST:8000", "localhost", "[::1]:8000", "[::1]"])
async def test_loopback_host_needs_no_token(host):
    authorize_request(make_mocked_request("GET", "/", {"Host": host}), "")


@pytest.mark.parametrize("host", ["other.example:8000", "127.0.0.1.other.example", "localhost.other.example:80"])
async def test_other_host_is_rejected_without_token(host):
    with pytest.raises(ApiError, match="Without a token"):
        authorize_request(make_mocked_request("GET", "/", {"Host": host, "Sec-Fetch-Site": "same-origin"}), "")

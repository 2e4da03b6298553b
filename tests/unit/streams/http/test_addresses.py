"""The URL that a worker advertises to other workers."""

import pytest

from nextpick.config.settings import Settings
from nextpick.errors import UsageError
from nextpick.streams.http.addresses import get_advertised_url


@pytest.mark.parametrize(
    ("advertise", "expected"),
    [
        ("fd00::1:8000", "http://[fd00::1]:8000"),
        ("2001:db8:0:1:2:3:4:5:8000", "http://[2001:db8:0:1:2:3:4:5]:8000"),
        ("[fd00::1]:8000", "http://[fd00::1]:8000"),
        ("10.0.0.1:8000", "http://10.0.0.1:8000"),
        ("[10.0.0.1]:8000", "http://10.0.0.1:8000"),
        ("worker-0.workers:8000", "http://worker-0.workers:8000"),
    ],
)
def test_advertised_url_is_valid(advertise, expected):
    assert get_advertised_url(Settings(advertise=advertise, http_token="secret"), ("::", 8000)) == expected


@pytest.mark.parametrize("advertise", ["fd00::1", "worker:port"])
def test_invalid_advertised_address_is_rejected(advertise):
    with pytest.raises(UsageError, match="expected HOST:PORT"):
        get_advertised_url(Settings(advertise=advertise, http_token="secret"), ("::", 8000))

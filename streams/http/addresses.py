"""Validates the address on which a worker listens, and derives the URL that it advertises to other workers."""

import socket
from contextlib import suppress
from ipaddress import ip_address

from yarl import URL

from nextpick.config.settings import Settings
from nextpick.errors import UsageError

NO_URL = "http://none.invalid"  # advertised by a worker that serves no HTTP

Address = tuple[str, int]  # host and port


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


def get_advertised_url(settings: Settings, address: Address | None) -> str:
    """Return the URL at which other workers look up the sessions of the worker that listens on `address`."""
    if not address:
        return NO_URL
    host, port = address
    if not is_loopback(host) and not settings.http_token:
        raise UsageError(f"Listening on {host} needs a token. Set NEXTPICK_HTTP_TOKEN, or listen on 127.0.0.1.")
    if settings.advertise:
        url = _parse_advertised_address(settings.advertise)
        if not (settings.http_token or is_loopback(url.host)):
            raise UsageError(f"Other workers can call {settings.advertise} only with a token. Set NEXTPICK_HTTP_TOKEN.")
        return str(url)
    return str(URL.build(scheme="http", host=socket.gethostname() if host in ("0.0.0.0", "::") else host, port=port))


def _parse_advertised_address(address: str) -> URL:
    """Parse HOST:PORT. An IPv6 host may lack its brackets, as it does in Kubernetes' `$(POD_IP):8000`."""
    host, _, port = address.rpartition(":")
    with suppress(ValueError):
        return URL.build(scheme="http", host=str(ip_address(host.strip("[]"))), port=int(port))
    try:
        return URL(f"http://{address}")
    except ValueError:
        raise UsageError(f"advertise is {address!r}; expected HOST:PORT, such as [fd00::1]:8000.") from None

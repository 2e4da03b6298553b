"""Bearer tokens for SASL OAUTHBEARER: from an OIDC token endpoint, from a file, or from AWS's MSK IAM signer."""

import asyncio
import json
import threading
import time
from base64 import b64encode
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.parse import quote_plus, urlencode
from urllib.request import Request, urlopen

from aiokafka.abc import AbstractTokenProvider
from aiokafka.errors import KafkaConnectionError

from nextpick.config.settings import Settings

REQUEST_TIMEOUT_SECONDS = 5
REFRESH_LIFETIME_FRACTION = 0.8
RETRY_INTERVAL_SECONDS = 1  # aiokafka reconnects ten times a second, which must not reach the token endpoint
DEFAULT_LIFETIME_SECONDS = 60  # for a response without expires_in
_AUTHENTICATION_SETTING_PREFIXES = "sasl_", "ssl_", "aws_"


class TokenError(KafkaConnectionError):
    """No token is available. As a connection error, it makes a running aiokafka client retry instead of crash."""

    def __init__(self, reason: str, is_permanent: bool) -> None:
        super().__init__(reason)
        self.reason, self.is_permanent = reason, is_permanent


class Token(NamedTuple):
    value: str
    lifetime_seconds: float


class TokenProvider(AbstractTokenProvider):
    """Caches the result of `fetch_token`. It is safe to share between threads and event loops."""

    def __init__(self, fetch_token: Callable[[], Token], sasl_extensions: dict[str, str]) -> None:
        self._fetch_token, self._sasl_extensions = fetch_token, sasl_extensions
        self._lock = threading.Lock()
        self._token_value = ""
        self._error: TokenError | None = None
        self._refresh_time = self._expiry_time = float("-inf")

    async def token(self) -> str:
        return await asyncio.to_thread(self._get_token)

    def extensions(self) -> dict[str, str]:
        return self._sasl_extensions

    def _get_token(self) -> str:
        with self._lock:
            if (start_time := time.monotonic()) >= self._refresh_time:
                try:
                    self._token_value, lifetime_seconds = self._fetch_token()
                except TokenError as error:
                    self._error, self._refresh_time = error, time.monotonic() + RETRY_INTERVAL_SECONDS
                else:
                    self._error, self._expiry_time = None, start_time + lifetime_seconds
                    self._refresh_time = start_time + REFRESH_LIFETIME_FRACTION * lifetime_seconds
            # After a failed refresh, the cached token is used until it expires.
            if self._error and time.monotonic() >= self._expiry_time:
                raise self._error.with_traceback(None)
            return self._token_value


_providers: dict[tuple[object, ...], TokenProvider] = {}


def get_token_provider(settings: Settings) -> TokenProvider:
    """Return the provider that all clients with the same authentication settings share."""
    cache_key = tuple(
        getattr(settings, name)
        for name in settings.__struct_fields__
        if name.startswith(_AUTHENTICATION_SETTING_PREFIXES)
    )
    if settings.sasl_mechanism == "AWS_MSK_IAM":
        fetch_token = partial(_sign_msk_token, settings.aws_region)
    elif settings.sasl_oauth_token_file:
        fetch_token = partial(_read_token_file, Path(settings.sasl_oauth_token_file))
    else:
        fetch_token = partial(_request_oidc_token, settings)
    pairs = (pair.strip().split("=", 1) for pair in settings.sasl_oauth_extensions.split(",") if pair)
    return _providers.setdefault(cache_key, TokenProvider(fetch_token, dict(pairs)))


def _request_oidc_token(settings: Settings) -> Token:
    """Run the client credentials grant of RFC 6749, with `sasl_username` and `sasl_password` as id and secret."""
    url = settings.sasl_oauth_token_url
    form = {"grant_type": "client_credentials"}
    if settings.sasl_oauth_scope:
        form["scope"] = settings.sasl_oauth_scope
    request = Request(url, urlencode(form).encode(), {"Accept": "application/json"})
    credentials = f"{quote_plus(settings.sasl_username)}:{quote_plus(settings.sasl_password)}"
    # A redirect must not carry the client secret to another host.
    request.add_unredirected_header("Authorization", f"Basic {b64encode(credentials.encode()).decode()}")
    context = settings.create_tls_context(trust_system_cas=True) if url.startswith("https:") else None
    try:
        with urlopen(request, timeout=REQUEST_TIMEOUT_SECONDS, context=context) as response:
            body = json.load(response)
        return Token(str(body["access_token"]), float(body.get("expires_in") or DEFAULT_LIFETIME_SECONDS))
    except HTTPError as error:
        error.close()
        is_permanent = error.code < HTTPStatus.INTERNAL_SERVER_ERROR and error.code != HTTPStatus.TOO_MANY_REQUESTS
        advice = " Check sasl_oauth_token_url, sasl_username, sasl_password and sasl_oauth_scope." * is_permanent
        raise TokenError(f"The token endpoint {url} returned HTTP {error.code}.{advice}", is_permanent) from None
    except (OSError, HTTPException) as error:
        raise TokenError(f"The request to the token endpoint {url} failed: {error}.", is_permanent=False) from None
    except ValueError, KeyError, TypeError:
        raise TokenError(f"The token endpoint {url} returned no JSON access_token.", is_permanent=True) from None


def _read_token_file(path: Path) -> Token:
    """Read the token with a lifetime of 0, so that each connection uses the file's current content."""
    try:
        token_value = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        # The message omits the path, which may be a token that was put in the wrong setting.
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise TokenError(f"Cannot read sasl_oauth_token_file: {reason}.", is_permanent=True) from None
    if not token_value:
        raise TokenError(f"The sasl_oauth_token_file {path} is empty.", is_permanent=False)
    return Token(token_value, 0)


def _sign_msk_token(region: str) -> Token:
    try:
        from aws_msk_iam_sasl_signer import MSKAuthTokenProvider
    except ImportError:
        reason = 'AWS_MSK_IAM needs the extra `msk`. In a checkout of nextpick, run: pip install ".[msk]"'
        raise TokenError(reason, is_permanent=True) from None
    try:
        token_value, _ = MSKAuthTokenProvider.generate_auth_token(region)
    except Exception as error:  # the signer raises AttributeError if the credential chain is empty
        reason = (
            f"Cannot sign an MSK IAM token for aws_region {region}: {error!r}. "
            "Check the AWS credentials of this process (environment, profile or role)."
        )
        raise TokenError(reason, is_permanent=False) from None
    # Temporary credentials can expire before the signature does, so the signer's expiry time is not used.
    return Token(token_value, DEFAULT_LIFETIME_SECONDS)

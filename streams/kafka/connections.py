"""Opens every aiokafka client, with the security settings, a startup retry and a diagnosis of connection failures."""

import asyncio
import ssl
import sys
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaClient, AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaConnectionError, KafkaError, SaslAuthenticationFailed, UnsupportedSaslMechanismError

from nextpick.config.settings import Settings
from nextpick.config.tls import AuthenticationError
from nextpick.errors import NextpickError
from nextpick.streams.kafka import aiokafka_compat
from nextpick.streams.kafka.oauth import TokenError, get_token_provider
from nextpick.streams.kafka.startup_marker import is_broker_starting

MAX_BATCH_BYTES = 900_000  # below a broker's default limit of 1 MiB, with a margin for the batch header
PROBE_TIMEOUT_SECONDS = 5
FLUSH_TIMEOUT_SECONDS = 2
CONNECT_RETRY_SECONDS = 0.25
MAX_IDLE_MS = 180_000  # Azure Event Hubs drops a connection without notice after 240,000 ms of idleness


class BrokerUnavailableError(NextpickError):
    """No broker responds. Unlike an AuthenticationError, it may be transient."""


@asynccontextmanager
async def open_producer(settings: Settings) -> AsyncIterator[AIOKafkaProducer]:
    async with _open(AIOKafkaProducer, settings, enable_idempotence=True, max_batch_size=MAX_BATCH_BYTES) as producer:
        aiokafka_compat.limit_request_size(producer)
        yield producer


def open_consumer(settings: Settings, **options: Any) -> AbstractAsyncContextManager[AIOKafkaConsumer]:
    """Open a consumer outside any group. The caller assigns its partitions."""
    defaults = {
        "enable_auto_commit": False,
        "auto_offset_reset": "earliest",
        "isolation_level": "read_committed",
        "fetch_max_wait_ms": 100,
    }
    return _open(AIOKafkaConsumer, settings, **defaults | options)


def open_admin(settings: Settings) -> AbstractAsyncContextManager[AIOKafkaAdminClient]:
    return _open(AIOKafkaAdminClient, settings)


def open_client(settings: Settings) -> AbstractAsyncContextManager[AIOKafkaClient]:
    """Open a low-level client, for single protocol requests."""
    return _open(AIOKafkaClient, settings)


def get_security_options(settings: Settings) -> dict[str, Any]:
    """Return the TLS and SASL keyword arguments of an aiokafka client."""
    options: dict[str, Any] = {"security_protocol": settings.security_protocol}
    if settings.security_protocol.endswith("SSL"):
        options["ssl_context"] = settings.create_tls_context()
    if settings.sasl_mechanism in ("OAUTHBEARER", "AWS_MSK_IAM"):
        options["sasl_mechanism"] = "OAUTHBEARER"
        options["sasl_oauth_token_provider"] = get_token_provider(settings)
    elif settings.security_protocol.startswith("SASL"):
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = settings.sasl_password
    return options


@asynccontextmanager
async def _open(client_class: Any, settings: Settings, **options: Any) -> AsyncIterator[Any]:
    """Connect, retrying for `broker_timeout` while no broker responds. A rejected login is not retried."""
    aiokafka_compat.apply_patches()
    deadline = time.monotonic() + settings.broker_timeout
    show_notice = sys.stderr is not None and sys.stderr.isatty()
    async with AsyncExitStack() as stack:
        while True:
            try:
                client = await stack.enter_async_context(_connect_once(client_class, settings, **options))
                break
            except BrokerUnavailableError:
                addresses = aiokafka_compat.parse_broker_addresses(settings.brokers)
                if any(is_broker_starting(host, port) for host, port in addresses):
                    deadline = time.monotonic() + settings.broker_timeout
                if time.monotonic() >= deadline:
                    raise
            if show_notice:
                print(f"Waiting for a Kafka broker at {settings.brokers}", file=sys.stderr)
                show_notice = False
            await asyncio.sleep(CONNECT_RETRY_SECONDS)
        yield client


@asynccontextmanager
async def _connect_once(client_class: Any, settings: Settings, **options: Any) -> AsyncIterator[Any]:
    client = client_class(
        bootstrap_servers=settings.brokers,
        client_id=settings.prefix,
        connections_max_idle_ms=MAX_IDLE_MS,
        **get_security_options(settings),
        **options,
    )
    try:
        try:
            await (client.bootstrap() if client_class is AIOKafkaClient else client.start())
        except KafkaConnectionError:
            raise await _diagnose_connection_failure(settings) from None
        await asyncio.sleep(0)  # stopping a consumer whose tasks have not started raises CancelledError
        yield client
    finally:
        if client_class is AIOKafkaProducer:
            await _stop_producer(client)
        else:
            await (client.stop() if client_class is AIOKafkaConsumer else client.close())


async def _stop_producer(producer: AIOKafkaProducer) -> None:
    """Bound the flush in `stop`, which never ends without a broker. Callers have awaited the writes that they need."""
    try:
        await asyncio.wait_for(producer.stop(), FLUSH_TIMEOUT_SECONDS)
    except TimeoutError:
        await aiokafka_compat.abort_producer(producer)


async def _diagnose_connection_failure(settings: Settings) -> NextpickError:
    """Connect to each broker again and return the error to raise, since aiokafka only logs the cause of a failure."""
    message = (
        f"No Kafka broker answers at {settings.brokers}. "
        "Set the address with --brokers, or start a broker with `nextpick broker`."
    )
    for host, port in aiokafka_compat.parse_broker_addresses(settings.brokers):
        broker = f"The broker at {host}:{port}"
        try:
            await aiokafka_compat.probe_broker(host, port, PROBE_TIMEOUT_SECONDS, get_security_options(settings))
        except TokenError as error:
            return (AuthenticationError if error.is_permanent else BrokerUnavailableError)(error.reason)
        except SaslAuthenticationFailed:
            return AuthenticationError(f"{broker} {_describe_login_failure(settings)}")
        except UnsupportedSaslMechanismError:
            return AuthenticationError(f"{broker} does not offer {settings.sasl_mechanism}. Change sasl_mechanism.")
        except ssl.SSLCertVerificationError as error:
            return AuthenticationError(
                f"{broker} has a certificate that cannot be trusted: {error.verify_message.rstrip('.')}. "
                "Set ssl_ca_file to its certificate authority, and use a host name that the certificate lists."
            )
        except (KafkaError, ssl.SSLError, ConnectionResetError, BrokenPipeError) as error:
            message = (
                f"{broker} closed the connection. Check that {settings.security_protocol} is the security_protocol "
                "of that port, and whether it requires a trusted client certificate (ssl_cert_file)."
            )
            # A proxy with no broker behind it also closes the connection, but not during or after a TLS handshake.
            if settings.security_protocol.endswith("SSL") and not isinstance(error, ConnectionResetError):
                return AuthenticationError(message)
        except OSError:
            continue
    return BrokerUnavailableError(message)


def _describe_login_failure(settings: Settings) -> str:
    if settings.sasl_mechanism == "AWS_MSK_IAM":
        return (
            f"rejected the AWS_MSK_IAM token. Check aws_region ({settings.aws_region}), and that "
            "the IAM policy of these AWS credentials allows kafka-cluster:Connect."
        )
    if settings.sasl_mechanism == "OAUTHBEARER":
        return "rejected the OAUTHBEARER token. Check its expiry, audience and scope, and sasl_oauth_extensions."
    return (
        f"refused the {settings.sasl_mechanism} login of {settings.sasl_username}. "
        "Check sasl_username, sasl_password and sasl_mechanism."
    )

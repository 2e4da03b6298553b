"""A real broker with the limits of Confluent Cloud and Azure Event Hubs, and a SASL OAUTHBEARER listener."""

import asyncio
import json
import threading
import time
from base64 import b64encode, urlsafe_b64decode, urlsafe_b64encode
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from nextpick.client import AsyncClient
from nextpick.config.settings import load_settings
from nextpick.config.tls import AuthenticationError
from nextpick.demo.local_broker import run_local_broker
from nextpick.errors import NextpickError
from nextpick.streams.faust.credentials import get_faust_credentials
from nextpick.streams.kafka import connections
from nextpick.streams.kafka.topics import ensure_topics
from nextpick.utils.processes import find_free_port
from tests.support.deployment import Deployment, wait_until
from tests.support.policy_proxy import CONFLUENT_CLOUD_LIMITS, run_policy_proxy

EVENT_HUBS_MAX_REQUEST_BYTES = 1_046_528
EVENT_HUBS_MAX_IDLE_MS = 240_000
SASL_SESSION_SECONDS = 2
CLIENT_SECRET = "hunter2"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    plain_port, limited_port, proxy_port, oauth_port = (find_free_port() for _ in range(4))
    plain, proxy, oauth = (f"127.0.0.1:{port}" for port in (plain_port, proxy_port, oauth_port))
    # Kafka's default OAUTHBEARER validator checks the claims of unsigned JWTs.
    login_module = "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule"
    properties = f"""
listeners={{listeners}},LIMITED://127.0.0.1:{limited_port},OAUTH://{oauth}
advertised.listeners=PLAINTEXT://{plain},LIMITED://{proxy},OAUTH://{oauth}
listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,LIMITED:PLAINTEXT,OAUTH:SASL_PLAINTEXT
socket.request.max.bytes={EVENT_HUBS_MAX_REQUEST_BYTES}
log.cleaner.backoff.ms=200
listener.name.oauth.sasl.enabled.mechanisms=OAUTHBEARER
listener.name.oauth.oauthbearer.sasl.jaas.config={login_module} required unsecuredLoginStringClaim_sub="broker";
listener.name.oauth.oauthbearer.connections.max.reauth.ms={SASL_SESSION_SECONDS * 1000}
"""
    limits, data_directory = dict(CONFLUENT_CLOUD_LIMITS), tmp_path_factory.mktemp("managed")
    with (
        run_local_broker(plain_port, data_directory, stop_timeout_seconds=0, extra_properties=properties),
        run_policy_proxy(proxy_port, limited_port, limits),
    ):
        yield SimpleNamespace(plain=plain, proxy=proxy, oauth=oauth, limits=limits)


@pytest.fixture
def deployment(cluster, tmp_path):
    with Deployment(cluster.plain, tmp_path) as deployment:
        yield deployment


def make_jwt(lifetime_seconds=3600):
    claims = {"sub": "nextpick", "iat": int(time.time()) - 7200, "exp": int(time.time()) + lifetime_seconds}
    parts = (urlsafe_b64encode(json.dumps(part).encode()).rstrip(b"=").decode() for part in ({"alg": "none"}, claims))
    return ".".join(parts) + "."


@pytest.fixture
def token_endpoint():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.forms.append(parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            expected_header = "Basic " + b64encode(f"client:{CLIENT_SECRET}".encode()).decode()
            self.send_response(server.status if self.headers["Authorization"] == expected_header else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": make_jwt(), "expires_in": server.expires_in}).encode())

        def log_message(self, *arguments):
            """Suppress the access log."""

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.forms, server.status, server.expires_in = [], 200, 3600
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def oauth_settings(cluster):
    return {"brokers": cluster.oauth, "security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "OAUTHBEARER"}


@pytest.fixture
def oidc_settings(oauth_settings, token_endpoint):
    url = f"http://127.0.0.1:{token_endpoint.server_port}/token"
    return oauth_settings | {"sasl_oauth_token_url": url, "sasl_username": "client", "sasl_password": CLIENT_SECRET}


@pytest.fixture
def msk_settings(oauth_settings, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-secret")
    return oauth_settings | {"sasl_mechanism": "AWS_MSK_IAM", "aws_region": "eu-west-1"}


async def connect_once(settings):
    async with AsyncClient(**settings):
        pass


async def test_topics_are_created_within_confluent_cloud_limits(cluster):
    partition_counts = await ensure_topics(load_settings({"brokers": cluster.proxy, "prefix": "accepted"}))
    assert {"accepted.items", "accepted.dead-letters", "accepted.sessions"} <= partition_counts.keys()


async def test_policy_violation_names_the_config_and_not_permissions(cluster, monkeypatch):
    monkeypatch.setitem(cluster.limits, "retention.ms", (0, 1))
    with pytest.raises(NextpickError, match=r"PolicyViolation.*'retention\.ms' with value '86400000'") as error:
        await ensure_topics(load_settings({"brokers": cluster.proxy, "prefix": "rejected"}))
    assert "as a user who may" not in str(error.value)


async def test_client_requests_fit_event_hubs_size_limit(deployment):
    events = [{"session_id": f"{index}-{'x' * 1000}", "item_id": "i" * 1000} for index in range(1500)]
    async with AsyncClient(brokers=deployment.brokers, prefix=deployment.prefix, timeout=20) as client:
        await client.send(*events)
    records = deployment.read_records(deployment.create_consumer("events"), len(events))
    assert {record.key().decode() for record in records} == {event["session_id"] for event in events}


@pytest.mark.parametrize("function_name", ["open_client", "open_admin", "open_consumer", "open_producer"])
async def test_idle_connections_close_before_event_hubs_drops_them(cluster, function_name):
    async with getattr(connections, function_name)(load_settings({"brokers": cluster.plain})) as client:
        kafka_client = getattr(client, "client", getattr(client, "_client", client))
        assert kafka_client._connections_max_idle_ms < EVENT_HUBS_MAX_IDLE_MS


def test_worker_with_oauth_keeps_serving_after_its_sasl_session_expires(deployment, oidc_settings):
    secret_file = deployment.directory / "secret"
    secret_file.write_text(oidc_settings.pop("sasl_password"))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in oidc_settings.items()]
    worker = deployment.start_worker(*flags, f"--sasl-password-file={secret_file}")
    consumer = deployment.create_consumer()
    for expected_length in range(1, 4):
        deployment.send_events([{"session_id": "s", "item_id": "a"}])
        assert deployment.read_recommendations(consumer, 1)[0]["session_length"] == expected_length
        time.sleep(SASL_SESSION_SECONDS * 0.6)
    assert worker.process.poll() is None, worker.read_output()
    assert CLIENT_SECRET not in worker.read_output()


async def test_clients_share_one_token_request(oidc_settings, token_endpoint):
    async with AsyncClient(prefix="oidc", sasl_oauth_scope="kafka", **oidc_settings) as client:
        await client.send_users({"user_id": 1})
    assert token_endpoint.forms == [{"grant_type": ["client_credentials"], "scope": ["kafka"]}]


async def test_expired_token_is_requested_again(oidc_settings, token_endpoint):
    token_endpoint.expires_in = 0.01
    await connect_once(oidc_settings)
    request_count = len(token_endpoint.forms)
    await asyncio.sleep(0.02)
    await connect_once(oidc_settings)
    assert len(token_endpoint.forms) > request_count


async def test_wrong_client_secret_is_a_permanent_error(oidc_settings):
    with pytest.raises(AuthenticationError, match="returned HTTP 401") as error:
        await connect_once(oidc_settings | {"sasl_password": "wrong-secret"})
    assert "wrong-secret" not in str(error.value)


async def test_token_endpoint_outage_is_a_retriable_error(oidc_settings, token_endpoint):
    token_endpoint.status = 503
    with pytest.raises(connections.BrokerUnavailableError, match="returned HTTP 503"):
        await connect_once(oidc_settings)


async def test_replaced_token_file_is_read_and_its_expired_token_is_reported(oauth_settings, tmp_path):
    token_file = tmp_path / "token"
    settings = oauth_settings | {"sasl_oauth_token_file": str(token_file), "sasl_oauth_extensions": "logicalCluster=a"}
    token_file.write_text(make_jwt() + "\n")
    await connect_once(settings)
    token_file.write_text(make_jwt(lifetime_seconds=-3600))
    with pytest.raises(AuthenticationError, match="rejected the OAUTHBEARER token"):
        await connect_once(settings)


async def test_msk_token_is_signed_for_the_configured_region(msk_settings):
    provider = get_faust_credentials(load_settings(msk_settings)).oauth_cb
    query = parse_qs(urlsplit(urlsafe_b64decode(await provider.token() + "==").decode()).query)
    assert query["Action"] == ["kafka-cluster:Connect"]
    assert query["X-Amz-Credential"][0].split("/")[::2] == ["dummy-id", "eu-west-1", "aws4_request"]


async def test_rejected_msk_token_names_the_region(msk_settings):
    with pytest.raises(AuthenticationError, match=r"rejected the AWS_MSK_IAM token.*eu-west-1"):
        await connect_once(msk_settings)


def test_worker_makes_kafka_compact_an_idle_users_topic(deployment):
    deployment.run_command("topics")
    producer, start_ms = deployment.create_producer(), int((time.time() - 8 * 86400) * 1000)
    for value in b'{"email": "private"}', None:
        producer.produce(f"{deployment.prefix}.users", value, "erased", timestamp=start_ms)
    producer.produce(f"{deployment.prefix}.sessions", None, b"\x92\x01\xa1s", partition=0, timestamp=start_ms)
    assert producer.flush(60) == 0
    deployment.start_worker()
    wait_until(
        lambda: deployment.read_records(deployment.create_consumer("users"), 1)[0].value() is None, interval_seconds=0.5
    )
    assert deployment.read_records(deployment.create_consumer("sessions"), 2)[1].value() is None
    # Recovery must ignore the tombstone in the changelog.
    deployment.processes[0].stop()
    deployment.start_worker()
    deployment.send_events([{"session_id": "s", "item_id": "a"}])
    assert deployment.read_recommendations(deployment.create_consumer(), 1)[0]["session_length"] == 1

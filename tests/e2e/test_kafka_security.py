"""TLS, SASL and ACLs on a real broker. Each role has only the ACLs that docs/guides/security.md gives it."""

import asyncio
import re
from pathlib import Path

import pytest
import pytest_asyncio
import trustme
import uvloop
from aiokafka.errors import TopicAuthorizationFailedError
from confluent_kafka.admin import ConfigResource
from faust.transport.drivers.aiokafka import credentials_to_aiokafka_auth

from nextpick.client import Client
from nextpick.config.settings import load_settings
from nextpick.config.tls import AuthenticationError
from nextpick.errors import NextpickError
from nextpick.storage.history import History
from nextpick.storage.object_store import ObjectStore
from nextpick.streams.faust.credentials import get_faust_credentials
from nextpick.streams.ingest.history_sink import copy_to_history
from nextpick.streams.ingest.metadata_topics import read_side_features
from nextpick.streams.kafka.connections import BrokerUnavailableError, open_client
from nextpick.streams.kafka.topic_metadata import describe_topics
from nextpick.streams.kafka.topics import ensure_topics
from tests.support.aiokafka_patches import apply_worker_patches_temporarily
from tests.support.deployment import Deployment, wait_until
from tests.support.secured_broker import PASSWORD, SecuredBroker

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "guides" / "security.md"
WRONG_PASSWORD = "hunter2"


def iter_documented_acls(prefix):
    yield from (("creator", operation, "TOPIC", f"{prefix}.") for operation in ("CREATE", "DESCRIBE", "ALTER_CONFIGS"))
    yield "worker", "DESCRIBE_CONFIGS", "TOPIC", f"{prefix}."
    yield "worker", "READ", "GROUP", f"{prefix}.workers"
    for topic, row in re.findall(r"^\| `<prefix>(\S+)`[^|]*\|(.*)\|$", MANUAL_PATH.read_text(), re.MULTILINE):
        for role, cell in zip(["worker", "trainer", "sender", "reader"], row.split("|"), strict=True):
            for operation in re.findall(r"\w+", cell.upper()):
                yield role, operation, "TOPIC", prefix + topic.removesuffix("<feed>")


def iter_flags(settings, directory):
    """Yield `settings` as command-line flags, with each password in a file in `directory`."""
    for name, value in settings.items():
        if name.endswith("password"):
            (directory / name).write_text(f"{value}\n")
            name, value = f"{name}_file", directory / name
        yield f"--{name.replace('_', '-')}={value}"


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with SecuredBroker(tmp_path_factory.mktemp("secured")).run() as broker:
        yield broker


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def deployment(broker):
    with Deployment(broker.get_address("PLAINTEXT"), broker.directory) as deployment:
        broker.grant_acls(iter_documented_acls(deployment.prefix))
        await ensure_topics(load_settings(broker.build_settings("LOGIN", "creator") | {"prefix": deployment.prefix}))
        yield deployment


async def test_documented_acls_suffice_for_each_role(broker, deployment):
    worker_settings = broker.build_settings("LOGIN", "worker", "SCRAM-SHA-512")
    worker = deployment.start_worker(*iter_flags(worker_settings, deployment.directory))
    with (
        Client(prefix=deployment.prefix, **broker.build_settings("MUTUAL", "sender")) as sender,
        Client(prefix=deployment.prefix, **broker.build_settings("LOGIN", "reader", "SCRAM-SHA-256")) as reader,
    ):
        recommendations = reader.picks(idle=60)
        sender.send_items({"item_id": 1})
        sender.withdraw_items(2)
        sender.send_users({"user_id": 1})
        # Events on the wrong partition and an invalid record make the worker use its other topics.
        producer, unkeyed_event = deployment.create_producer(), '{"session_id": "unkeyed", "item_id": 1}'
        for partition, value in (0, unkeyed_event), (1, unkeyed_event), (0, "invalid"):
            producer.produce(f"{deployment.prefix}.events", value, partition=partition)
        assert producer.flush(60) == 0
        sender.send({"session_id": "s", "item_id": 1})
        assert sorted(next(recommendations).session_id for _ in range(3)) == ["s", "unkeyed", "unkeyed"]
        with pytest.raises(NextpickError, match="events is missing"):
            reader.send({"session_id": "s", "item_id": 1})
    trainer_settings = load_settings(broker.build_settings("CLEAR", "trainer") | {"prefix": deployment.prefix})
    assert await copy_to_history(History(ObjectStore(deployment.store)), trainer_settings) == 3
    assert list((await read_side_features(trainer_settings)).users) == ["1"]
    worker.stop()
    assert worker.process.returncode == 0, worker.read_output()
    assert PASSWORD not in worker.read_output()


def test_uvloop_tls_connection_closes_with_request_in_flight(broker, monkeypatch):
    async def close_during_request():
        # Without the patch, closing would wait 30 s for the broker's close_notify.
        async with asyncio.timeout(20), open_client(load_settings(broker.build_settings("TLS"))) as client:
            await describe_topics(client, ["any"])
            request_task = asyncio.create_task(describe_topics(client, ["any"]))
            await asyncio.sleep(0)
            request_task.cancel()
            connections = list(client._conns.values())
        return [connection._closed_fut.done() for connection in connections]

    apply_worker_patches_temporarily(monkeypatch)
    assert [uvloop.run(close_during_request()) for _ in range(10)] == [[True]] * 10


def test_write_without_acl_fails(broker, deployment):
    with (
        Client(prefix=deployment.prefix, **broker.build_settings("LOGIN", "trainer")) as client,
        pytest.raises(TopicAuthorizationFailedError),
    ):
        client.send({"session_id": "s", "item_id": 1})


async def create_topics_with_acls(broker, prefix, operations):
    """Create the topics as the super user, and return the settings of a user with only `operations` on them."""
    await ensure_topics(load_settings({"brokers": broker.get_address("PLAINTEXT"), "prefix": prefix}))
    broker.grant_acls(("creator", operation, "TOPIC", f"{prefix}.") for operation in operations)
    return load_settings(broker.build_settings("LOGIN", "creator") | {"prefix": prefix})


async def test_wrong_config_without_alter_acl_fails_with_the_fix(broker, tmp_path):
    deployment = Deployment(broker.get_address("PLAINTEXT"), tmp_path)
    settings = await create_topics_with_acls(broker, deployment.prefix, ["DESCRIBE", "DESCRIBE_CONFIGS"])
    deployment.configure_topic("items", {"cleanup.policy": "delete"})
    resource = ConfigResource("topic", f"{deployment.prefix}.items")
    wait_until(lambda: broker.admin.describe_configs([resource])[resource].result()["cleanup.policy"].value == "delete")
    with pytest.raises(NextpickError, match=r"lacks the AlterConfigs ACL.*items --add-config cleanup\.policy=compact$"):
        await ensure_topics(settings)


async def test_config_check_without_describe_acl_fails_only_if_required(broker, caplog):
    settings = await create_topics_with_acls(broker, "restricted", ["DESCRIBE"])
    assert "restricted.items" in await ensure_topics(settings)
    assert "Grant this user the DescribeConfigs ACL" in caplog.text
    with pytest.raises(NextpickError, match="Grant this user the DescribeConfigs ACL"):
        await ensure_topics(settings, require_config_access=True)


def test_tls_without_login_connects(broker):
    with Client(prefix="anonymous", **broker.build_settings("TLS")) as client:
        client.send_users({"user_id": 1})
    assert "anonymous.users" in broker.admin.list_topics(timeout=30).topics


@pytest.mark.parametrize("listener", ["TLS", "MUTUAL", "LOGIN", "CLEAR"])
def test_faust_credentials_have_configured_protocol(broker, listener):
    settings = load_settings(broker.build_settings(listener, "worker"))
    options = credentials_to_aiokafka_auth(get_faust_credentials(settings))
    assert options["security_protocol"] == settings.security_protocol
    assert bool(options["ssl_context"]) == (listener != "CLEAR")


def assert_connection_fails(settings, error_class, expected_text):
    with pytest.raises(error_class, match=expected_text) as failure:
        Client(**settings)
    assert WRONG_PASSWORD not in str(failure.value)


def test_authentication_error_names_wrong_credential(broker):
    login, mutual = broker.build_settings("LOGIN", "sender"), broker.build_settings("MUTUAL", "sender")
    untrusted_certificate = broker.issue_certificate("untrusted", trustme.CA(), PASSWORD)
    for settings, expected_text in [
        (login | {"sasl_password": WRONG_PASSWORD}, "refused the PLAIN login of sender"),
        (login | {"sasl_password": WRONG_PASSWORD, "sasl_mechanism": "SCRAM-SHA-256"}, "refused the SCRAM"),
        (broker.build_settings("CLEAR", "sender", "SCRAM-SHA-256"), "does not offer SCRAM-SHA-256"),
        (login | {"ssl_ca_file": ""}, "cannot be trusted"),
        (login | {"brokers": login["brokers"].replace("127.0.0.1", "localhost")}, "Hostname mismatch"),
        (login | {"ssl_ca_file": "absent.pem"}, "Cannot read ssl_ca_file"),
        (mutual | {"ssl_key_password": WRONG_PASSWORD}, "needs its ssl_key_password"),
        (mutual | {"ssl_cert_file": ""}, "client certificate"),
        (mutual | {"ssl_cert_file": untrusted_certificate}, "client certificate"),
    ]:
        assert_connection_fails(settings, AuthenticationError, expected_text)


def test_wrong_security_protocol_is_named_and_retriable(broker):
    for settings, expected_text in [
        ({"brokers": broker.get_address("TLS")}, "Check that PLAINTEXT is"),
        ({"brokers": broker.get_address("CLEAR")}, "Check that PLAINTEXT is"),
        (broker.build_settings("TLS") | {"brokers": broker.get_address("PLAINTEXT")}, "Check that SSL is"),
    ]:
        assert_connection_fails(settings, BrokerUnavailableError, expected_text)


def test_worker_with_wrong_password_exits_without_traceback(broker, deployment):
    settings = broker.build_settings("LOGIN", "worker") | {"sasl_password": WRONG_PASSWORD}
    stderr = deployment.run_command("worker", *iter_flags(settings, deployment.directory), exit_code=1).stderr
    assert "refused the PLAIN login of worker" in stderr
    assert not re.search(f"ERROR|Traceback|{WRONG_PASSWORD}", stderr)


def test_send_times_out_and_client_closes_after_broker_stops(broker):
    """This must be the last test of the module, since it stops the broker."""
    with Client(prefix="anonymous", timeout=30, **broker.build_settings("TLS")) as client:
        client.send_users({"user_id": 1})
        broker.process.stop(0)
        client._client._timeout = 0.2
        with pytest.raises(BrokerUnavailableError, match="has not acknowledged"):
            client.send_users({"user_id": 2})

"""Shared fixtures. Each imports what it needs itself, so that a unit test loads no Kafka client, S3 client or torch."""

import os
import secrets
import socket

import pytest
from hypothesis import settings as hypothesis_settings

hypothesis_settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis_settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def isolated_environment():
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed_port:
        for name in [name for name in os.environ if name.startswith("NEXTPICK_")]:
            patch.delenv(name)
        patch.setenv("NEXTPICK_BROKER_TIMEOUT", "100ms")  # so that tests of an unavailable broker do not wait for it
        closed_port.bind(("127.0.0.1", 0))  # so that no test reaches a developer's broker at the default address
        patch.setenv("NEXTPICK_BROKERS", f"127.0.0.1:{closed_port.getsockname()[1]}")
        yield


@pytest.fixture(scope="session")
def brokers(tmp_path_factory):
    from tests.support.deployment import run_kafka_broker

    with run_kafka_broker(tmp_path_factory.mktemp("broker")) as address:
        yield address


@pytest.fixture
def deployment(brokers, tmp_path):
    from tests.support.deployment import Deployment

    with Deployment(brokers, tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    """The URL of a bucket on a local S3 server, which the environment points S3 clients to."""
    from tests.support.seaweedfs import run_s3_server

    with run_s3_server(tmp_path_factory.mktemp("s3"), "shop") as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield "s3://shop"


@pytest.fixture(params=["directory", "s3"])
def store_url(request, tmp_path):
    if request.param == "directory":
        return str(tmp_path / "store")
    return f"{request.getfixturevalue('bucket')}/{secrets.token_hex(4)}"


@pytest.fixture(scope="session")
def ascending_release():
    """A release that predicts item n + 1 after item n."""
    from tests.support.synthetic_events import generate_ring_events, train_release

    return train_release(generate_ring_events(step=1, has_timestamps=True))


@pytest.fixture(scope="session")
def descending_release():
    """A release that predicts item n - 1 after item n, with other item indices and another hidden state size."""
    from tests.support.synthetic_events import generate_ring_events, train_release

    return train_release(generate_ring_events(step=-1, item_count=70, seed=1), ["gru"])


@pytest.fixture(scope="session")
def for_you_release():
    """A release of the built-in feed `for_you`, trained on `generate_taste_events`."""
    from tests.support.synthetic_events import generate_taste_events, train_release

    return train_release(generate_taste_events(), feed_name="for_you", feeds={})


@pytest.fixture(scope="session")
def save_releases():
    from tests.support.releases import save_releases

    return save_releases

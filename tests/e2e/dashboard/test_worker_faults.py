"""The dashboard of a worker whose store is on S3, as faults accumulate. It has its own broker, which a test stops."""

import json
import re
import secrets
import signal
from urllib.request import urlopen

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from nextpick.releases.artifacts import MANIFEST, Release, get_release_directory
from nextpick.reporting.report import save_report
from nextpick.storage.object_store import ObjectStore
from tests.support.dashboard import build_events, look_up_id
from tests.support.deployment import Deployment, wait_until
from tests.support.kafka_cluster import KafkaCluster
from tests.support.releases import promote_release, save_releases
from tests.support.shop_history import build_shop_report, make_impression

CORRUPT_RELEASE_ID = "20270101-000000-c0ffee"
BACKLOG_EVENT_COUNT = 138_000


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with KafkaCluster(tmp_path_factory.mktemp("kafka"), node_count=1) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def deployment(cluster, bucket, ascending_release, tmp_path_factory):
    """A worker that has started with a corrupt live release, whose predecessor is intact."""
    store_url = f"{bucket}/{secrets.token_hex(4)}"
    with Deployment(cluster.brokers, tmp_path_factory.mktemp("faults"), store_url) as deployment:
        corrupt_release = Release(replace(ascending_release.manifest, id=CORRUPT_RELEASE_ID), ascending_release.files)
        deployment.rollout_log = rollout_log = save_releases(store_url, ascending_release, corrupt_release)
        promote_release(rollout_log, CORRUPT_RELEASE_ID, "second")
        manifest_path = f"{get_release_directory('next', CORRUPT_RELEASE_ID)}/{MANIFEST}"
        rollout_log.store.delete_path(manifest_path)
        rollout_log.store.create_file(manifest_path, b"corrupt")
        deployment.worker = deployment.start_worker("--session-timeout", "1s")
        deployment.url = deployment.worker.url
        yield deployment


@pytest.fixture
def page(browser_tab, deployment):
    """The dashboard, without the shared fixture's check for errors: the browser logs each failed request."""
    browser_tab.goto(deployment.url)
    expect(browser_tab.locator("#feed")).to_have_value("next")
    yield browser_tab
    browser_tab.unroute_all()
    browser_tab.goto("about:blank")


def test_corrupt_live_release_is_reported_until_rollback(page, deployment, ascending_release):
    expected_warning = f"live release {CORRUPT_RELEASE_ID}, and is serving release {ascending_release.manifest.id}"
    expect(page.locator("#warnings")).to_contain_text(expected_warning)
    expect(page.locator("#status")).to_have_text("Degraded")
    expect(page.locator("#releases .badge")).to_have_text(["failed to load", "serving"])
    deployment.rollout_log.update_state(lambda state: state.roll_back())
    expect(page.locator("#releases .badge")).to_have_text(["live", "rolled back"])
    expect(page.locator("#status")).to_have_text("Serving")


def test_report_is_read_from_s3(page, deployment, tmp_path):
    save_report(ObjectStore(deployment.store), build_shop_report(tmp_path, [make_impression("list", placement="cart")]))
    expect(page.locator("#placements tbody th")).to_have_text(["cart"])


def test_expired_session_is_reported(page, deployment):
    deployment.send_events(build_events("expiring", 1))
    assert deployment.read_recommendations(deployment.create_consumer(), 1)[0]["session_id"] == "expiring"
    look_up_id(page, "session_id", "expiring")
    expect(page.locator("#session-error")).to_contain_text("No such session")


def test_lag_is_reported_at_top(page, deployment):
    def read_lagging_status():
        with urlopen(f"{deployment.url}/dashboard/worker") as response:
            status = json.load(response)
        return status["lag"] > BACKLOG_EVENT_COUNT / 2 and status

    deployment.worker.process.send_signal(signal.SIGSTOP)
    deployment.send_events(build_events(f"s{n % 5000}", n % 60)[0] for n in range(BACKLOG_EVENT_COUNT))
    deployment.worker.process.send_signal(signal.SIGCONT)
    # The worker may clear the backlog between two of the page's polls, so the page gets a status from during it.
    status = wait_until(read_lagging_status)
    page.route("**/dashboard/worker*", lambda route: route.fulfill(json=status))
    expect(page.locator("#warnings li", has_text=f"The lag is {status['lag']:,} records")).to_be_in_viewport()
    expect(page.locator("#status")).to_have_text("Degraded")


def test_stopped_broker_is_reported_at_top(page, cluster):
    cluster.nodes[0].stop(timeout_seconds=0)
    expect(page.locator("#warnings li", has_text="No Kafka broker answers")).to_be_in_viewport()
    expect(page.locator("#status")).to_have_text("Degraded")


def test_figures_of_stopped_worker_are_dimmed_and_dated(page, deployment):
    expect(page.locator("#releases code")).to_have_count(2)
    deployment.worker.stop(timeout_seconds=0)
    expected_warning = re.compile(r"^The worker is not responding\. The figures below are from .*\d\d:\d\d:\d\d\.$")
    expect(page.locator("#warnings")).to_have_text(expected_warning)
    expect(page.locator("main")).to_have_css("opacity", "0.5")
    expect(page.locator("#traffic svg text").last).to_have_text(re.compile(r"\d\d:\d\d:\d\d$"))
    expect(page.locator("#session-error")).to_contain_text("The worker is not responding.")
    expect(page.locator("#releases code")).to_have_count(2)
    assert "Failed to fetch" not in page.text_content("body")

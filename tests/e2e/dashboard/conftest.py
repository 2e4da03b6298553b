"""One worker and one Chromium for the dashboard's tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nextpick.releases.artifacts import save_release
from nextpick.releases.rollouts import ReleaseStatus, RolloutLog
from nextpick.storage.object_store import ObjectStore
from tests.support.dashboard import DESKTOP_VIEWPORT, TOKEN, build_catalogue
from tests.support.deployment import Deployment

BROWSER_FLAGS = "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def deployment(brokers, ascending_release, tmp_path_factory):
    """A worker with a token, a catalogue, a live release for `next`, and no release for `similar`."""
    with Deployment(brokers, tmp_path_factory.mktemp("dashboard")) as deployment:
        log, release_id = RolloutLog(ObjectStore(deployment.store), "next"), ascending_release.manifest.id
        save_release(log.store, ascending_release)
        log.update_state(lambda state: state.releases.update({release_id: ReleaseStatus("stored", "just trained")}))
        log.update_state(lambda state: state.promote_release(release_id, "first release"))
        (deployment.directory / "nextpick.toml").write_text("count = 5\n[feeds.similar]\n")
        (token_path := deployment.directory / "http-token").write_text(TOKEN)
        deployment.url = deployment.start_worker("--http-token-file", token_path).url
        deployment.send_items(build_catalogue())
        yield deployment


@pytest.fixture(scope="package")
def browser_tab():
    if not (chromium_path := shutil.which("chromium")):
        pytest.fail("These tests need `chromium` on PATH. `make browser` installs it.")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium_path, args=BROWSER_FLAGS) as browser,
    ):
        # The certificate of the tests' TLS proxy is from a temporary authority.
        yield browser.new_page(http_credentials={"username": "any", "password": TOKEN}, ignore_https_errors=True)


@pytest.fixture
def dashboard_url(deployment):
    return deployment.url


@pytest.fixture
def page(browser_tab, dashboard_url):
    """The dashboard, newly loaded. It must log no error or policy violation, and request no other origin."""
    errors, requested_urls = [], []
    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "request": lambda request: requested_urls.append(request.url),
    }
    for event, listener in listeners.items():
        browser_tab.on(event, listener)
    browser_tab.set_viewport_size(DESKTOP_VIEWPORT)
    browser_tab.mouse.move(0, 0)  # a hovered card pauses the session's refresh
    assert "default-src 'none'" in browser_tab.goto(dashboard_url).headers["content-security-policy"]
    expect(browser_tab.locator("#feed")).to_have_value("next")
    yield browser_tab
    for event, listener in listeners.items():
        browser_tab.remove_listener(event, listener)
    browser_tab.goto("about:blank")
    assert not errors and all(url.startswith(dashboard_url) for url in requested_urls)

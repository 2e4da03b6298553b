"""The dashboard behind a proxy that terminates TLS."""

import pytest
from playwright.sync_api import expect

from tests.support.tls_proxy import run_tls_proxy


@pytest.fixture(params=["", "/tools/nextpick"], ids=["root", "path prefix"])
def dashboard_url(request, deployment):
    with run_tls_proxy(deployment.url, request.param) as url:
        yield url


def test_page_loads_and_sends_events(page):
    expect(page.locator("#status")).to_have_text("Serving")
    page.fill("#search", "lantern 07")
    page.click("#search-results button")
    expect(page.locator(".card .title").first).to_have_text("Lantern 08")
    expect(page.locator("#releases .badge").first).to_have_text("live")

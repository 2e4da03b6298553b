"""The dashboard in Firefox. Playwright needs its own build of Firefox, so these tests use Selenium."""

import shutil
from urllib.parse import quote

import pytest
from selenium.webdriver import ActionChains, Firefox, FirefoxOptions, FirefoxService, Keys
from selenium.webdriver.common.by import By

from tests.support.dashboard import MARKUP, MARKUP_ITEM_NUMBER, TOKEN, build_events
from tests.support.deployment import wait_until
from tests.support.programs import install_conda_program


@pytest.fixture(scope="module")
def browser():
    if not (firefox_path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.fail("These tests need `firefox-esr` or `firefox` on PATH. `make browser` installs it.")
    options = FirefoxOptions()
    options.binary_location = firefox_path
    options.add_argument("--headless")
    service = FirefoxService(str(install_conda_program("geckodriver", ">=0.37", "geckodriver")))
    with Firefox(options, service) as browser:
        yield browser


@pytest.fixture
def firefox(browser, deployment):
    """A new session on the dashboard, with the token in the URL."""
    browser.get(deployment.url.replace("//", f"//any:{quote(TOKEN, safe='')}@"))
    wait_for_texts(browser, "#status", ["Serving"])
    wait_until(lambda: read_texts(browser, ".card[aria-disabled=false]"))
    return browser


def read_texts(firefox, selector):
    script = "return Array.from(document.querySelectorAll(arguments[0]), (node) => node.textContent)"
    return firefox.execute_script(script, selector)


def wait_for_texts(firefox, selector, expected_texts):
    wait_until(lambda: read_texts(firefox, selector) == expected_texts, description=f"{selector} = {expected_texts}")


def test_keyboard_search_and_double_click_send_one_event_each(firefox):
    firefox.find_element(By.ID, "search").send_keys("lantern 07")
    wait_for_texts(firefox, "#search-results b", ["Lantern 07"])
    ActionChains(firefox).send_keys(Keys.ARROW_DOWN, Keys.ENTER).perform()
    enabled_top_title = "#recommendations li:first-child [aria-disabled=false] .title"
    wait_for_texts(firefox, enabled_top_title, ["Lantern 08"])
    card = firefox.find_element(By.CLASS_NAME, "card")
    firefox.execute_script("arguments[0].scrollIntoView()", card)
    ActionChains(firefox).double_click(card).perform()
    wait_for_texts(firefox, enabled_top_title, ["Lantern 09"])
    assert read_texts(firefox, "#interactions .chip") == ["Lantern 07", "Lantern 08"]


def test_lookup_renders_markup_as_text_beside_charts_and_releases(firefox, deployment):
    deployment.send_events(build_events("firefox", MARKUP_ITEM_NUMBER))
    firefox.find_element(By.ID, "lookup-id").send_keys("firefox", Keys.ENTER)
    wait_for_texts(firefox, "#interactions .chip", [MARKUP])
    wait_for_texts(firefox, "#releases .badge.success", ["live"])
    wait_until(lambda: read_texts(firefox, "#traffic .line"))
    assert not read_texts(firefox, "main img, .injected")

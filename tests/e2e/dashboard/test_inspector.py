"""The session inspector: what it shows, and which events it sends."""

import re
from itertools import count

from playwright.sync_api import expect

from tests.support.dashboard import (
    LONG_TITLE,
    LONG_TITLE_ITEM_NUMBER,
    MARKUP,
    MARKUP_ITEM_NUMBER,
    PHONE_VIEWPORT,
    build_events,
    look_up_id,
    open_session,
    record_sent_events,
    send_raw_events,
)

LIST_CLIPPED_TEXTS = """nodes => nodes
    .filter(node => node.clientWidth && (node.scrollWidth > node.clientWidth || node.scrollHeight > node.clientHeight))
    .map(node => node.textContent)"""


def test_search_and_clicks_build_session_that_can_be_reopened(page, deployment):
    expect(page.locator("#recommendations .title").first).to_contain_text("Lantern")
    page.fill("#search", "07 LANT")
    page.click("#search-results button")
    first_card = page.locator(".card").first
    expect(first_card.locator(".title")).to_have_text("Lantern 08")
    expect(first_card.locator(".attributes")).to_have_text("Glow8.50")
    expect(first_card.locator(".explanation")).to_have_text(re.compile(r"^Lantern 07[5-9]\d%$"))
    first_card.click()
    expect(first_card.locator(".title")).to_have_text("Lantern 09")
    session_id, consumer = page.inner_text("#identity"), deployment.create_consumer()
    records = (deployment.read_recommendations(consumer, 1)[0] for _ in count())
    top_item_ids = (record["items"][0] for record in records if record["session_id"] == session_id)
    assert [next(top_item_ids) for _ in range(2)] == ["item-8", "item-9"]
    page.reload()
    expect(page.locator("#interactions .chip")).to_have_text(["Lantern 07", "Lantern 08"])
    page.click("#new-session")
    expect(page.locator("#interactions")).to_contain_text("None yet")
    page.fill("#lookup input", session_id)
    page.keyboard.press("Enter")
    expect(page.locator("#interactions .chip")).to_have_count(2)


def test_markup_in_titles_ids_and_dead_letters_is_rendered_as_text(page, deployment):
    deployment.send_events(build_events(MARKUP, MARKUP_ITEM_NUMBER - 1))
    send_raw_events(deployment, MARKUP)
    expect(page.locator("#dead-letters pre").first).to_have_text(MARKUP)
    page.click("#refresh-sessions")
    page.locator("#sessions b", has_text=MARKUP).click()
    expect(page.locator("#identity")).to_have_text(MARKUP)
    expect(page.locator("#recommendations .title").first).to_have_text(MARKUP)
    deployment.send_events(build_events(MARKUP, MARKUP_ITEM_NUMBER))
    expect(page.locator("#interactions .chip", has_text=MARKUP)).to_have_text(MARKUP)
    page.fill("#search", "onerror")
    expect(page.locator("#search-results b")).to_have_text(MARKUP)
    assert page.locator("main img, .injected").count() == 0 and page.title() == "nextpick"
    # The long texts must not overflow a narrow viewport.
    page.set_viewport_size({"width": 360, "height": 720})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_double_click_sends_one_event(page, deployment):
    open_session(page, deployment, "double-click", 10)
    with record_sent_events(page) as events:
        page.locator(".card").first.dblclick(delay=50)
        expect(page.locator(".card .title").first).to_have_text("Lantern 12")
        expect(page.locator(".card").first).to_be_enabled()
    assert [event["item_id"] for event in events] == ["item-11"]


def test_second_click_of_slow_double_click_sends_nothing(page, deployment):
    open_session(page, deployment, "slow-double-click", 10)
    with record_sent_events(page) as events:
        page.locator(".card").first.click()
        expect(page.locator(".card .title").first).to_have_text("Lantern 12")
        expect(page.locator(".card").first).to_be_enabled()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        expect(page.locator(".card").first).to_be_enabled()
    assert [event["item_id"] for event in events] == ["item-11"]


def test_cards_send_nothing_while_another_session_loads(page, deployment):
    deployment.send_events(build_events("second", 30))
    open_session(page, deployment, "first", 20)
    held_routes = []
    page.route("**/dashboard/visitor?session_id=second*", lambda route: held_routes.append(route))
    with record_sent_events(page) as events:
        look_up_id(page, "session_id", "second")
        expect(page.locator(".card").first).to_be_disabled()
        page.locator(".card").first.click(force=True)
        expect(page.locator("#identity")).to_have_text("first")
        for route in held_routes:
            route.continue_()
        page.unroute_all()
        expect(page.locator("#interactions .chip")).to_have_text(["Lantern 30"])
    assert not events


def test_arrow_keys_and_enter_select_cards_and_keep_focus(page, deployment):
    open_session(page, deployment, "keyboard", 14)
    cards = page.locator(".card")
    cards.first.focus()
    page.keyboard.press("ArrowRight")
    expect(cards.nth(1)).to_be_focused()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("Enter")
    expect(page.locator("#interactions .chip")).to_have_text(["Lantern 14", "Lantern 15"])
    expect(cards.first.locator(".title")).to_have_text("Lantern 16")
    expect(cards.first).to_be_focused()


def test_titles_are_whole_on_phone(page, deployment):
    page.set_viewport_size(PHONE_VIEWPORT)
    open_session(page, deployment, "phone", LONG_TITLE_ITEM_NUMBER - 1)
    page.fill("#search", "shelter")
    texts = page.locator("#inspector :is(b, bdi, .note, .chip, .explanation, .card)")
    for selector in ".card .title", "#search-results b":
        expect(page.locator(selector).first).to_have_text(LONG_TITLE)
    assert texts.evaluate_all(LIST_CLIPPED_TEXTS) == []
    page.locator(".card").first.click()
    for selector in ".chip", ".explanation":
        expect(page.locator(selector, has_text=LONG_TITLE).first).to_be_visible()
    assert texts.evaluate_all(LIST_CLIPPED_TEXTS) == []
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]

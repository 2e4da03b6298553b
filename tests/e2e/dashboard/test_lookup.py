"""Looking up a session or a user by id."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import build_events, look_up_id, open_session


def test_user_shows_events_of_all_sessions(page, deployment):
    deployment.send_events(build_events("laptop", 3, 4, 5, user_id="ann"))
    look_up_id(page, "user_id", "ann")
    expect(page.locator("#interactions .chip")).to_have_text(["Lantern 03", "Lantern 04", "Lantern 05"])
    expect(page.locator("#session-summary")).to_contain_text("3 recent events")
    page.locator(".card", has=page.locator(".title", has_text="Lantern 06")).click()
    expect(page.locator("#interactions .chip")).to_have_text([f"Lantern 0{number}" for number in range(3, 7)])


@pytest.mark.parametrize(("id_type", "expected_text"), [("session_id", "No such session"), ("user_id", "No such user")])
def test_unknown_id_is_reported_and_cannot_receive_events(page, id_type, expected_text):
    look_up_id(page, id_type, "dashboard-unknown")
    expect(page.locator("#session-error")).to_contain_text(expected_text)
    expect(page.locator(".card")).to_have_count(0)
    page.fill("#search", "lantern 07")
    expect(page.locator("#search-results button")).to_be_disabled()


def test_spaces_around_id_are_trimmed(page, deployment):
    deployment.send_events(build_events("pasted", 8))
    look_up_id(page, "session_id", " pasted\N{NO-BREAK SPACE} ")
    expect(page.locator("#interactions .chip")).to_have_text(["Lantern 08"])


def test_back_returns_to_new_session(page, deployment):
    new_session_id = page.locator("#identity", has_text="dashboard-").inner_text()
    open_session(page, deployment, "visited", 9)
    page.go_back()
    expect(page.locator("#identity")).to_have_text(new_session_id)
    expect(page.locator("#interactions")).to_contain_text("None yet")


def test_lookup_has_visible_label(page):
    expect(page.locator("#lookup").get_by_text("Look up a session or user")).to_be_visible()

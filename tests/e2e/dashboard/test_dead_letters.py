"""The list of dead letters."""

from playwright.sync_api import expect

from nextpick.streams.http.dashboard.dead_letters import PREVIEW_BYTES
from tests.support.dashboard import send_raw_events


def test_dead_letters_are_newest_first_and_truncated(page, deployment):
    large_value, incomplete_event = b"\xff\0" + b"x" * 700_000, '{"session_id": "s"}'
    send_raw_events(deployment, *(f"bad {index}" for index in range(12)), large_value, large_value, incomplete_event)
    preview = r"\xff\x00" + "x" * (PREVIEW_BYTES - 2)
    expected_previews = [incomplete_event, preview, preview, *(f"bad {index}" for index in range(11, 4, -1))]
    expect(page.locator("#dead-letters pre")).to_have_text(expected_previews)
    expect(page.locator("#dead-letters b").first).to_contain_text("item_id")
    expect(page.locator("#dead-letters li").nth(1)).to_contain_text(f"700,002 bytes from {deployment.prefix}.events:")

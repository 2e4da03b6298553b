"""The charts, the rates and the feed selector."""

import re

from playwright.sync_api import expect

from tests.support.dashboard import build_events


def test_charts_and_rates_follow_traffic_and_selected_feed(page, deployment, ascending_release):
    events = [event for n in range(20) for event in build_events(f"s{n}", n, n + 1, n + 2)]
    deployment.send_events(events + build_events("other", "unknown"))
    release_labels = page.locator("#hit-rate .legend > :not(.baseline)")
    expect(release_labels).to_have_text([ascending_release.manifest.id.rpartition("-")[2]])
    fallback_rate, unknown_item_rate = (page.locator("#rates strong").nth(index) for index in (1, 2))
    expect(unknown_item_rate).to_have_text(re.compile(r"^1\.\d%$"))  # one of 61 events, since this test sends the first
    page.reload()  # the charts must now show samples from before the page loaded
    for chart_id in "traffic", "latency", "hit-rate":
        expect(page.locator(f"#{chart_id} .line").first).to_be_attached()
    expect(page.locator("#scope")).to_contain_text("this worker's")
    page.select_option("#feed", "similar")
    expect(fallback_rate).to_have_text("100%")
    expect(page.locator("#releases")).to_contain_text("None yet")
    expect(page.locator("#session-summary")).to_have_text("0 events · model popular")


def test_hit_rate_is_drawn_beside_release_alone_and_popularity(page, deployment):
    # The popularity baseline scores a batch against the ranking from an earlier one.
    for start in 0, 10, 20:
        deployment.send_events(event for n in range(start, start + 10) for event in build_events(f"b{n}", n, n + 1))
    expect(page.locator("#hit-rate strong")).to_have_text("100%")
    expected_labels = ["without ranker 100%", re.compile(r"^popularity [1-4]?\d(\.\d)?%$")]
    expect(page.locator("#hit-rate .legend .baseline")).to_have_text(expected_labels)
    for baseline in page.locator("#hit-rate svg .baseline").all():
        expect(baseline.locator(".line").first).to_be_attached()


def test_feed_in_address_survives_reload_and_new_session(page):
    page.select_option("#feed", "similar")
    page.click("#new-session")
    page.reload()
    expect(page).to_have_url(re.compile(r"#session_id=[\w-]+&feed=similar$"))
    expect(page.locator("#feed")).to_have_value("similar")
    expect(page.locator("#session-summary")).to_have_text("0 events · model popular")

"""Item search."""

import pytest
from playwright.sync_api import expect

from tests.support.dashboard import TENT_COUNT


@pytest.mark.parametrize(
    ("query", "expected_summary", "expected_row_count"),
    [("tent", "30 results", TENT_COUNT), ("item-", "The first 50 of 60 results", 50), ("zzz", "No item matches.", 0)],
)
def test_results_are_counted(page, query, expected_summary, expected_row_count):
    page.fill("#search", query)
    expect(page.locator("#search-summary")).to_have_text(expected_summary)
    expect(page.locator("#search-results button")).to_have_count(expected_row_count)


def test_accents_are_ignored(page):
    page.fill("#search", "cafe creme")
    expect(page.locator("#search-results b")).to_have_text(["Café crème"])


def test_only_sold_out_items_are_marked(page):
    page.fill("#search", "-29")
    expect(page.locator("#search-results .note")).to_have_text(["Glow", "sold-29sold out"])


def test_arrow_keys_and_enter_select_result_and_return_focus(page):
    page.fill("#search", "lantern 2")
    results = page.locator("#search-results button")
    expect(results.first).to_be_enabled()
    expected_title = results.nth(1).locator("b").inner_text()
    for key in "ArrowDown", "ArrowUp", "Enter", "ArrowDown", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#interactions .chip")).to_have_text([expected_title])
    expect(page.locator("#search")).to_be_focused()

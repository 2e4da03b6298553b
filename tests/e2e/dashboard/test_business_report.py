"""The report that the trainer saves, on the dashboard."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from nextpick.reporting.report import REPORTS_DIRECTORY, save_report
from nextpick.storage.object_store import ObjectStore
from tests.support.dashboard import MARKUP, PHONE_VIEWPORT
from tests.support.shop_history import build_shop_report, make_event, make_exposure, make_impression


@pytest.fixture
def store(deployment):
    yield (store := ObjectStore(deployment.store))
    store.delete_path(REPORTS_DIRECTORY)


def build_experiment_report(directory, unit_counts, buyer_counts):
    """Return the report of an even split, with the given counts for the control and for a variant named MARKUP."""
    split, exposures, purchases = {"control": 50, MARKUP: 50}, [], []
    for variant, unit_count, buyer_count in zip(split, unit_counts, buyer_counts, strict=True):
        session_ids = [f"{len(variant)}-{number}" for number in range(unit_count)]
        exposures += [make_exposure(variant, split=split, session_id=each, experiment=MARKUP) for each in session_ids]
        purchases += [make_event("purchase", 10, session_id=each, value=20.0) for each in session_ids[:buyer_count]]
    return build_shop_report(directory, exposures, purchases)


def test_missing_report_is_explained(page):
    expect(page.locator("#report-date")).to_contain_text("None yet")


def test_placements_are_shown_with_age_of_report(page, store, tmp_path):
    impressions = [make_impression(f"list-{number}", placement=MARKUP, items=["a"]) for number in range(4)]
    events = [make_event("view", 5, recommendation_id="list-0"), make_event("purchase", 10, value=1234.5)]
    report = build_shop_report(tmp_path, impressions, events)
    report.generated_at = datetime.now(UTC) - timedelta(days=3, hours=1)
    save_report(store, report)
    expected_cells = [MARKUP, "4", "1", "25.00%", "0", "1", "25.00%", "1,234.50"]
    expect(page.locator("#placements tbody :is(th, td)")).to_have_text(expected_cells)
    expect(page.locator("#report-date")).to_have_text(re.compile(r"^As of .+ \(3 days ago\)"))


def test_experiment_shows_verdict_and_lift_with_names_as_text(page, store, tmp_path):
    page.set_viewport_size(PHONE_VIEWPORT)
    save_report(store, build_experiment_report(tmp_path, unit_counts=(500, 500), buyer_counts=(100, 200)))
    expect(page.locator("#experiments .verdict")).to_contain_text(f"{MARKUP} is ahead.")
    expect(page.locator("#experiments h3")).to_have_text(f"Experiment {MARKUP}")
    expect(page.locator("#experiments .badge")).to_have_text(["significant"])
    expect(page.get_by_label("Lifts").locator("td").first).to_contain_text("+100.0% (+")
    assert page.locator("main img, .injected").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]


def test_sample_ratio_mismatch_is_flagged(page, store, tmp_path):
    save_report(store, build_experiment_report(tmp_path, unit_counts=(700, 300), buyer_counts=(70, 200)))
    expect(page.locator("#experiments .badge")).to_have_text(["sample-ratio mismatch"])
    expect(page.locator("#experiments .verdict")).to_contain_text("cannot be trusted")

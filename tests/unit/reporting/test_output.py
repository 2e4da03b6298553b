import json
import re
import time
from datetime import UTC, datetime, timedelta
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from nextpick.cli.main import nextpick
from nextpick.cli.report import parse_start_time
from nextpick.reporting.page import render_page
from nextpick.reporting.report import REPORTS_DIRECTORY, read_latest_report, save_report
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.processes import find_free_port
from tests.support.shop_history import build_shop_report, make_event, make_exposure

MARKUP_NAME = "<b>$x^$\x1b[2J[red]店"
ESCAPED_NAME = "<b>$x^$\\x1b[2J[red]店"


@pytest.fixture(scope="module")
def store_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def report(store_directory):
    names = {"placement": MARKUP_NAME, "experiment": MARKUP_NAME, "recommendation_id": "r"}
    exposure = make_exposure(MARKUP_NAME, split={"control": 50, MARKUP_NAME: 50}, **names)
    return build_shop_report(
        store_directory, [exposure], [make_event("purchase", 1, recommendation_id="r", value=12.5)]
    )


def run_without_broker(store_directory, *arguments):
    flags = ["--store", str(store_directory), "--brokers", f"127.0.0.1:{find_free_port()}"]
    return CliRunner().invoke(nextpick, ["report", *flags, *arguments], catch_exceptions=False).stdout


def test_page_keeps_names_as_text(report):
    page = render_page(report)
    labels = [list(ElementTree.fromstring(svg).itertext()) for svg in re.findall(r"<svg.*?</svg>", page, re.DOTALL)]
    assert [ESCAPED_NAME in each for each in labels] == [True, True]
    assert "<b>" not in page and "\x1b" not in page


def test_page_is_self_contained(report):
    assert not re.search(r'<script|<link|src=|href="[^#]|url\([^#]', render_page(report))


def test_table_keeps_names_as_text(report, store_directory):
    rows = [line.split() for line in run_without_broker(store_directory).splitlines()]
    assert [ESCAPED_NAME, "1", "1", "100.00%", "0", "1", "100.00%", "12.50"] in rows


def test_json_has_stored_history_without_broker(report, store_directory):
    result = json.loads(run_without_broker(store_directory, "--json"))
    assert result["experiments"][MARKUP_NAME]["variants"][MARKUP_NAME]["revenue"] == 12.5


def test_store_keeps_newest_reports(report, tmp_path):
    store = ObjectStore(str(tmp_path))
    assert read_latest_report(store) is None
    for hours in range(4):
        save_report(store, newest := replace(report, generated_at=report.generated_at + timedelta(hours=hours)))
    assert read_latest_report(store) == newest
    assert len(store.list_directory(REPORTS_DIRECTORY)) == 2


@pytest.mark.parametrize(
    "text", ["2027-01-31", "20270131", "2027-01-31T01:00+01:00", "2027-01-31T00:00Z", "1801353600"]
)
def test_since_accepts_dates_and_timestamps(text):
    assert parse_start_time(text) == datetime(2027, 1, 31, tzinfo=UTC).timestamp()


def test_since_accepts_duration():
    assert time.time() - 86400 <= parse_start_time("24h") <= time.time() - 86400


def test_since_rejects_other_text():
    with pytest.raises(ValueError, match="such as 7d"):
        parse_start_time("yesterday")

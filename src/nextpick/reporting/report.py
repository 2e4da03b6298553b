"""The report, and its copy in the store. Workers import this module, so it needs no polars.

Field names are the keys of `nextpick report --json`. Rates and lifts are fractions, and times are in UTC.
"""

from datetime import datetime

import msgspec
from msgspec import Struct

from nextpick.experiments.lift import Lift
from nextpick.storage.commit_log import decode_versioned
from nextpick.storage.object_store import ObjectStore

REPORT_FORMAT = 1
REPORTS_DIRECTORY = "reports"
REVENUE_DECIMALS = 6  # Rounding removes the floating-point noise of a sum, which varies with its order.
KEPT_REPORT_COUNT = 2  # A reader may have listed the directory just before the newest report was added.


class PlacementReport(Struct, kw_only=True):
    impression_count: int
    click_count: int  # of impressions that an event names
    click_through_rate: float
    cart_count: int  # of credited cart events
    order_count: int  # of orders with a credited line
    conversion_rate: float  # orders per impression
    revenue: float  # of the credited lines, net of refunds


class VariantReport(Struct, kw_only=True):
    percent: float
    unit_count: int
    converted_count: int  # of units with an order
    order_count: int
    conversion_rate: float
    revenue: float  # all that the units spent after their first exposure, net of refunds
    revenue_per_unit: float
    conversion_lift: Lift | None = None  # None for the control
    revenue_lift: Lift | None = None


class ExperimentReport(Struct, kw_only=True):
    """The results of one revision of an experiment."""

    revision: str
    unit: str  # "user" or "session"
    start_time: datetime  # of the first exposure
    end_time: datetime  # of the last exposure
    control: str
    variants: dict[str, VariantReport]  # the control is first
    revenue_cap: float | None  # the most that one unit counts for in `revenue_lift`
    has_sample_ratio_mismatch: bool
    leader: str | None  # the variant that is significantly ahead
    # By metric, the units in all variants together that detect a lift of 10%; None until they can be estimated.
    required_unit_counts: dict[str, int | None]
    summary: str  # the verdict in plain sentences, which contain variant names
    earlier_revisions: list[ExperimentReport] = []  # newest first


class Report(Struct, kw_only=True):
    format: int = REPORT_FORMAT
    generated_at: datetime
    since: datetime | None
    attribution_window: str  # as the setting is written, such as "7d"
    placements: dict[str, PlacementReport] = {}  # most impressions first
    experiments: dict[str, ExperimentReport] = {}  # the newest revision of each


def save_report(store: ObjectStore, report: Report) -> None:
    """Add `report` to the store, whose files are write-once, and delete all but the newest reports."""
    store.create_file(f"{REPORTS_DIRECTORY}/{report.generated_at:%Y%m%dT%H%M%S%f}.json", msgspec.json.encode(report))
    for path in _list_report_paths(store)[:-KEPT_REPORT_COUNT]:
        store.delete_path(path)


def read_latest_report(store: ObjectStore) -> Report | None:
    """Return the newest report that the trainer has saved, or None if there is none. Raises `StoreError`."""
    for path in reversed(_list_report_paths(store)):
        if (content := store.read_file(path)) is not None:
            return decode_versioned(content, Report, REPORT_FORMAT, path)
    return None


def _list_report_paths(store: ObjectStore) -> list[str]:
    return [f"{REPORTS_DIRECTORY}/{name}" for name in store.list_directory(REPORTS_DIRECTORY) if name.endswith(".json")]

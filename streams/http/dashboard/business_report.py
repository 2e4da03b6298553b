"""The trainer's latest report, in the rows and sentences that `nextpick report` prints."""

from functools import partial

import msgspec

from nextpick.reporting import tables
from nextpick.reporting.report import ExperimentReport, read_latest_report
from nextpick.storage.object_store import ObjectStore
from nextpick.utils.threads import run_in_thread

MAX_PLACEMENTS = 50  # those with the most impressions

type Table = list[dict[str, str]]  # Each row maps a column's heading to its text.


class ExperimentSummary(msgspec.Struct):
    """The newest revision of an experiment. Times are in epoch seconds."""

    name: str
    start_time: float
    end_time: float
    has_leader: bool
    has_sample_ratio_mismatch: bool
    verdict: str
    variants: Table
    lifts: Table
    lift_note: str


class ReportSummary(msgspec.Struct):
    timestamp: float
    attribution_window: str
    placement_count: int
    placements: Table
    experiments: list[ExperimentSummary]


async def read_report_summary(store: ObjectStore) -> ReportSummary | None:
    """Return None if the trainer has saved no report."""
    return await run_in_thread(partial(_read_summary, store))


def _read_summary(store: ObjectStore) -> ReportSummary | None:
    if (report := read_latest_report(store)) is None:
        return None
    return ReportSummary(
        report.generated_at.timestamp(),
        report.attribution_window,
        len(report.placements),
        tables.list_placement_rows(report)[:MAX_PLACEMENTS],
        [_summarize_experiment(name, experiment) for name, experiment in report.experiments.items()],
    )


def _summarize_experiment(name: str, experiment: ExperimentReport) -> ExperimentSummary:
    return ExperimentSummary(
        name=tables.escape_controls(name),
        start_time=experiment.start_time.timestamp(),
        end_time=experiment.end_time.timestamp(),
        has_leader=experiment.leader is not None,
        has_sample_ratio_mismatch=experiment.has_sample_ratio_mismatch,
        verdict=tables.escape_controls(experiment.summary),
        variants=tables.list_variant_rows(experiment),
        lifts=tables.list_lift_rows(experiment),
        lift_note=tables.describe_lifts(experiment),
    )

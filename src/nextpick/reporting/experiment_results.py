"""Counts what the units of each experiment spent after their first exposure, one revision at a time."""

from collections.abc import Mapping
from datetime import UTC, datetime
from math import inf
from typing import NamedTuple

import msgspec
import polars as pl

from nextpick.config.experiments import Experiment
from nextpick.experiments.comparison import VariantOutcomes, compare_variants
from nextpick.reporting.report import REVENUE_DECIMALS, ExperimentReport, VariantReport
from nextpick.reporting.summary import summarize_comparison
from nextpick.reporting.visitors import add_visitors, hash_ids

_REVISION_COLUMNS = "experiment", "experiment_revision"
_REVISION_KEY = pl.struct(_REVISION_COLUMNS).hash()


class _Revision(NamedTuple):
    experiment: str
    name: str
    key: int
    split: str  # as JSON
    start_time: float
    end_time: float
    has_user_units: bool


def summarize_experiments(
    impressions: pl.LazyFrame, order_lines: pl.DataFrame, logins: pl.DataFrame, experiments: Mapping[str, Experiment]
) -> dict[str, ExperimentReport]:
    """Return the report of each experiment's newest revision. `impressions` is the result of `scan_impressions`."""
    exposures = impressions.drop_nulls("experiment")
    revisions = _list_revisions(exposures, experiments)
    hashed_exposures = _read_hashed_exposures(exposures)
    reports: dict[str, ExperimentReport] = {}
    for revision in revisions:
        units = _find_units(hashed_exposures.filter(revision_key=revision.key), revision.has_user_units, logins)
        lines = order_lines.filter(pl.col("max_time") < _get_replacement_time(revision, revisions))
        report = _build_revision_report(revision, units, _sum_spending(units, lines, revision.has_user_units))
        if newest := reports.get(revision.experiment):
            newest.earlier_revisions.append(report)
        else:
            reports[revision.experiment] = report
    return reports


def _list_revisions(exposures: pl.LazyFrame, experiments: Mapping[str, Experiment]) -> list[_Revision]:
    """Return the revisions, the most recently served first."""
    # An experiment on users assigns an anonymous request by its session, and one on sessions does the reverse.
    is_user_unit, has_user = pl.col("unit") == "user", pl.col("user_id").is_not_null()
    revisions = (
        exposures.group_by(_REVISION_COLUMNS)
        .agg(
            pl.col("split").first(),
            start_time=pl.col("timestamp").min(),
            end_time=pl.col("timestamp").max(),
            assigns_users=is_user_unit.any(),
            ignores_users=(has_user & ~is_user_unit).any(),
        )
        .sort("end_time", "start_time", *_REVISION_COLUMNS, descending=True)
        .collect(engine="streaming")
    )
    # If every exposure is anonymous, only the settings show the unit.
    is_configured = pl.col("experiment").is_in([name for name, each in experiments.items() if each.unit == "user"])
    has_user_units = (pl.col("assigns_users") | is_configured) & ~pl.col("ignores_users")
    columns = *_REVISION_COLUMNS, _REVISION_KEY.alias("key"), "split", "start_time", "end_time", has_user_units
    return list(map(_Revision._make, revisions.select(columns).rows()))


def _get_replacement_time(revision: _Revision, revisions: list[_Revision]) -> float:
    """Return the time from which purchases belong to a later revision of the same experiment, or infinity."""
    successors = (
        each for each in revisions if each.experiment == revision.experiment and each.end_time > revision.end_time
    )
    return max(revision.end_time, min((each.start_time for each in successors), default=inf))


def _read_hashed_exposures(exposures: pl.LazyFrame) -> pl.DataFrame:
    return exposures.select(
        *hash_ids("session_id", "user_id"),
        pl.col("variant").cast(pl.Categorical),
        revision_key=_REVISION_KEY,
        time="timestamp",
    ).collect(engine="streaming")


def _find_units(exposures: pl.DataFrame, has_user_units: bool, logins: pl.DataFrame) -> pl.DataFrame:
    """Return each `unit` with the `variant` and the `exposure_time` of its first exposure.

    A visitor who logs in may be assigned twice, by session and by user. They count once, in the first variant.
    """
    if has_user_units:
        exposures = add_visitors(exposures, logins).select("variant", "time", unit="visitor")
    else:
        exposures = exposures.select("variant", "time", unit=pl.coalesce("session_id", "user_id"))
    exposures = exposures.sort("time")  # With millions of units, this takes less memory than `group_by`.
    return exposures.filter(pl.col("unit").is_first_distinct()).rename({"time": "exposure_time"})


def _sum_spending(units: pl.DataFrame, lines: pl.DataFrame, has_user_units: bool) -> pl.DataFrame:
    """Return the `variant`, `revenue` and `order_count` of each unit that ordered after its first exposure."""
    # The joins below would otherwise build their hash tables from all units, of which few have ordered.
    units = units.filter(pl.col("unit").is_in(pl.concat([lines["visitor"], lines["session_id"]]).implode()))
    unit = pl.col("visitor")
    if not has_user_units:
        unit = pl.when(pl.col("session_id").is_in(units["unit"].implode())).then("session_id").otherwise(unit)
    return (
        lines.select("max_time", "order", "revenue", unit=unit)
        .join(units, "unit")
        .filter(pl.col("max_time") >= pl.col("exposure_time"))
        .group_by("variant", "unit")
        .agg(pl.col("revenue").sum().round(REVENUE_DECIMALS), order_count=pl.col("order").n_unique())
    )


def _build_revision_report(revision: _Revision, units: pl.DataFrame, spending: pl.DataFrame) -> ExperimentReport:
    split = msgspec.json.decode(revision.split, type=dict[str, float])
    unit_counts = dict(units["variant"].value_counts().rows())
    buyers = {name: spending.filter(variant=name) for name in split}
    outcomes = {name: VariantOutcomes(unit_counts.get(name, 0), buyers[name]["revenue"].to_numpy()) for name in split}
    comparison, unit = compare_variants(outcomes, split), "user" if revision.has_user_units else "session"
    variants = {
        name: VariantReport(
            percent=split[name],
            unit_count=unit_count,
            converted_count=len(revenues),
            order_count=int(buyers[name]["order_count"].sum()),
            conversion_rate=len(revenues) / max(unit_count, 1),
            revenue=(revenue := round(float(revenues.sum()), REVENUE_DECIMALS)),
            revenue_per_unit=revenue / max(unit_count, 1),
            conversion_lift=comparison.lifts.get(name, {}).get("conversion"),
            revenue_lift=comparison.lifts.get(name, {}).get("revenue"),
        )
        for name, (unit_count, revenues) in outcomes.items()
    }
    return ExperimentReport(
        revision=revision.name,
        unit=unit,
        start_time=datetime.fromtimestamp(revision.start_time, UTC),
        end_time=datetime.fromtimestamp(revision.end_time, UTC),
        control=comparison.control,
        variants=variants,
        revenue_cap=comparison.revenue_cap,
        has_sample_ratio_mismatch=comparison.has_sample_ratio_mismatch,
        leader=comparison.leader,
        required_unit_counts=comparison.required_unit_counts,
        summary=summarize_comparison(comparison, split, unit, revision.end_time - revision.start_time),
    )

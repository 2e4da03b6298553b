"""Builds the report from the histories of impressions and of events."""

from datetime import UTC, datetime
from math import inf

import polars as pl

from nextpick.config.settings import Settings
from nextpick.reporting.actions import ActionReader
from nextpick.reporting.attribution import summarize_placements
from nextpick.reporting.experiment_results import summarize_experiments
from nextpick.reporting.orders import build_order_lines
from nextpick.reporting.products import GroupIds, add_products, read_release_group_ids
from nextpick.reporting.report import Report
from nextpick.reporting.visitors import add_visitors, find_logins, hash_ids
from nextpick.storage.history import History, retry_if_part_replaced
from nextpick.storage.impressions import scan_impressions
from nextpick.storage.object_store import ObjectStore
from nextpick.storage.training_window import MAX_CLOCK_SKEW_SECONDS


@retry_if_part_replaced
def build_report(
    store: ObjectStore, settings: Settings, since: float | None = None, group_ids: GroupIds | None = None
) -> Report:
    """Report on the impressions from the epoch time `since` on. `group_ids` override those of the live release."""
    generated_at, impressions = datetime.now(UTC), scan_impressions(store, since)
    (history := History(store)).refresh()
    # A click may precede its impression by the clock of the device that sent it.
    reader = ActionReader(history, settings, -inf if since is None else since - MAX_CLOCK_SKEW_SECONDS)
    actions, logins = reader.read_actions()
    logins = _merge_logins(logins, actions, impressions)
    actions = add_products(add_visitors(actions, logins), {**read_release_group_ids(store), **(group_ids or {})})
    order_lines = build_order_lines(actions, reader.read_activity, settings.session_timeout)
    return Report(
        generated_at=generated_at,
        since=None if since is None else datetime.fromtimestamp(since, UTC),
        attribution_window=settings.attribution_window.to_text(),
        placements=summarize_placements(impressions, actions, order_lines, settings.attribution_window),
        experiments=summarize_experiments(impressions, order_lines, logins, settings.experiments),
    )


def _merge_logins(event_logins: pl.DataFrame, actions: pl.DataFrame, impressions: pl.LazyFrame) -> pl.DataFrame:
    """Return the logins in events and in impressions, for only the sessions in which a row needs one."""
    impression_ids = impressions.select(*hash_ids("session_id", "user_id"), time="timestamp")
    anonymous = pl.concat(
        rows.filter(pl.col("user_id").is_null()).select("session_id") for rows in (actions.lazy(), impression_ids)
    )
    is_needed = pl.col("session_id").is_in(anonymous.collect(engine="streaming").to_series().implode())
    return find_logins(pl.concat([event_logins.lazy(), impression_ids]).filter(is_needed))

"""Credits clicks, cart events and purchases to placements. The last click on a product gets all the credit."""

import polars as pl

from nextpick.reporting.actions import IS_POSITIVE
from nextpick.reporting.report import REVENUE_DECIMALS, PlacementReport
from nextpick.reporting.visitors import hash_ids

_CLICK_KEYS = "recommendation_id", "item_id"


def summarize_placements(
    impressions: pl.LazyFrame, actions: pl.DataFrame, order_lines: pl.DataFrame, window_seconds: float
) -> dict[str, PlacementReport]:
    """Return the totals of each placement. `impressions` is the result of `scan_impressions`."""
    clicks = actions.filter(IS_POSITIVE).select(*_CLICK_KEYS, "visitor", "product", "time").drop_nulls()
    clicked = _resolve_placements(impressions, clicks)
    clicks = clicks.join(clicked, _CLICK_KEYS).sort("time", "placement")
    carts = _credit_placements(actions.filter(pl.col("action") == "cart"), clicked, clicks, window_seconds)
    lines = _credit_placements(order_lines, clicked, clicks, window_seconds)
    totals = impressions.group_by("placement").agg(impression_count=pl.len()).collect(engine="streaming")
    for counts in (
        clicked.group_by("placement").agg(click_count=pl.col("recommendation_id").n_unique()),
        carts.group_by("placement").agg(cart_count=pl.len()),
        lines.group_by("placement").agg(pl.col("revenue").sum(), order_count=pl.col("order").n_unique()),
    ):
        totals = totals.join(counts, "placement", "left")
    totals = totals.fill_null(0).with_columns(
        pl.col("revenue").round(REVENUE_DECIMALS),
        click_through_rate=pl.col("click_count") / pl.col("impression_count"),
        conversion_rate=pl.col("order_count") / pl.col("impression_count"),
    )
    rows = totals.sort("impression_count", "placement", descending=[True, False]).to_dicts()
    return {row.pop("placement"): PlacementReport(**row) for row in rows}


def _resolve_placements(impressions: pl.LazyFrame, clicks: pl.DataFrame) -> pl.DataFrame:
    """Return the `placement` of each pair of `recommendation_id` and `item_id` in `clicks` whose list was logged.

    A recommendation has one id in every feed's topic. Of its placements, the first that showed the item is chosen.
    """
    impressions = impressions.select(*hash_ids("recommendation_id"), "placement", "timestamp", item_id="items")
    is_named = pl.col("recommendation_id").is_in(clicks["recommendation_id"].implode())
    named = impressions.drop("item_id").filter(is_named).collect(engine="streaming")
    shared_ids = named.filter(pl.col("recommendation_id").is_duplicated())["recommendation_id"]
    shown_items = (
        impressions.filter(pl.col("recommendation_id").is_in(shared_ids.implode()))
        .head(len(shared_ids))  # Usually this is 0, and the lists are not read.
        .explode("item_id")
        .select("recommendation_id", "placement", *hash_ids("item_id"), is_shown=True)
        .join(clicks.lazy(), _CLICK_KEYS, "semi")
        .collect(engine="streaming")
    )
    return (
        clicks.select(_CLICK_KEYS)
        .unique()
        .join(named, "recommendation_id")
        .join(shown_items, [*_CLICK_KEYS, "placement"], "left")
        .sort("is_shown", "timestamp", "placement", nulls_last=True)
        .unique(_CLICK_KEYS, keep="first")
        .select(*_CLICK_KEYS, "placement")
    )


def _credit_placements(
    events: pl.DataFrame, clicked: pl.DataFrame, clicks: pl.DataFrame, window_seconds: float
) -> pl.DataFrame:
    """Return the `events` that earn credit, with the `placement` that they name or else that of their last click."""
    keys = ["visitor", "product"]
    # The as-of join is slow for millions of groups, and few clicks lead to a cart event or a purchase.
    clicks = clicks.join(events, keys, "semi", maintain_order="left")
    clicks = clicks.select(*keys, click_time="time", clicked_placement="placement")
    is_in_window = pl.col("time") - pl.col("click_time") <= window_seconds
    return (
        events.join(clicked, _CLICK_KEYS, "left")
        .sort("max_time")
        .join_asof(clicks, left_on="max_time", right_on="click_time", by=keys, check_sortedness=False)
        .with_columns(placement=pl.coalesce("placement", pl.when(is_in_window).then("clicked_placement")))
        .drop_nulls("placement")
    )

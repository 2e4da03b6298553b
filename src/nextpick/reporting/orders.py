"""Turns purchases and refunds into order lines with their net revenue."""

from collections.abc import Callable

import polars as pl

from nextpick.reporting.actions import IS_REFUND
from nextpick.reporting.visitors import SESSION_KEY


def build_order_lines(
    actions: pl.DataFrame, read_activity: Callable[[pl.Series], pl.DataFrame], session_timeout: float
) -> pl.DataFrame:
    """Return the purchases in `actions`, oldest first, with a key of their `order` and their net `revenue`.

    `actions` must have visitors. `read_activity` is the method of `ActionReader`.
    """
    lines = actions.filter(pl.col("action") == "purchase").sort("time", "item_id", "value").with_row_index("line")
    lines = _subtract_refunds(lines, actions.filter(IS_REFUND)).with_columns(session_key=SESSION_KEY)
    session_starts = _find_session_starts(lines.filter(pl.col("order_id").is_null()), read_activity, session_timeout)
    lines = lines.join_asof(
        session_starts, left_on="time", right_on="start_time", by="session_key", check_sortedness=False
    )
    return lines.with_columns(order=pl.coalesce("order_id", pl.struct("session_key", "start_time", "visitor").hash()))


def _find_session_starts(
    lines: pl.DataFrame, read_activity: Callable[[pl.Series], pl.DataFrame], session_timeout: float
) -> pl.DataFrame:
    """Return each `start_time` of a session, for the keys whose `lines` are far enough apart to be in several."""
    spans = lines.group_by("session_key").agg(seconds=pl.col("time").max() - pl.col("time").min())
    session_keys = spans.filter(pl.col("seconds") > session_timeout)["session_key"]
    activity = read_activity(session_keys) if len(session_keys) else lines.clear()
    is_start = (pl.col("time").diff() > session_timeout).fill_null(True).over("session_key")
    return activity.sort("time").filter(is_start).select("session_key", start_time="time")


def _subtract_refunds(lines: pl.DataFrame, refunds: pl.DataFrame) -> pl.DataFrame:
    # A shop may report both the return of an item and the refund for it.
    is_repeated = (pl.col("action") == "return") & (pl.col("action") == "refund").any().over("line")
    is_unvalued = pl.col("value").is_null()
    refunded = (
        _match_refunds(refunds, lines)
        .filter(~is_repeated)
        .group_by("line")
        .agg(
            refunded_value=pl.col("value").sum(),
            unvalued_quantity=pl.col("quantity").fill_null(float("inf")).filter(is_unvalued).sum(),
        )
    )
    remaining = pl.col("value").fill_null(0) - pl.col("refunded_value").fill_null(0)
    # A refund without a value takes back the line's value for its quantity, or all of it, but no more than remains.
    fraction = (pl.col("unvalued_quantity") / pl.col("quantity").replace(0, 1).fill_null(1)).clip(upper_bound=1)
    implied_value = pl.min_horizontal((pl.col("value") * fraction).fill_null(0), remaining.clip(lower_bound=0))
    lines = lines.join(refunded, "line", "left", maintain_order="left")
    return lines.with_columns(revenue=remaining - implied_value).drop("refunded_value", "unvalued_quantity")


def _match_refunds(refunds: pl.DataFrame, lines: pl.DataFrame) -> pl.DataFrame:
    """Add the `line` that each refund takes back, and drop the refunds of purchases that are not in `lines`.

    That is the item's line in the refund's order, else the order's first line, else the visitor's last purchase of it
    unless that is in another order. The `order_id` of a credit note may be its own number, and so names no order.
    """
    item_lines = lines.group_by("order_id", "item_id").agg(item_line=pl.col("line").min())
    first_lines = lines.group_by("order_id").agg(first_line=pl.col("line").min())
    purchases = lines.select("visitor", "item_id", purchase_time="time", latest_line="line", latest_order_id="order_id")
    is_other_order = (pl.col("order_id") != pl.col("latest_order_id")).fill_null(False) & ~pl.col("is_credit_note")
    latest_line = pl.when(~is_other_order).then("latest_line")
    return (
        refunds.join(item_lines, ["order_id", "item_id"], "left")
        .join(first_lines, "order_id", "left")
        .sort("max_time")
        .join_asof(
            purchases, left_on="max_time", right_on="purchase_time", by=["visitor", "item_id"], check_sortedness=False
        )
        .select("action", "quantity", "value", line=pl.coalesce("item_line", "first_line", latest_line))
        .drop_nulls("line")
    )

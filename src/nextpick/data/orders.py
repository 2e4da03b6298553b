"""Groups purchases into orders, which feeds based on carts train on in place of sessions."""

from functools import partial
from math import inf

import polars as pl

from nextpick.config.event_types import EventTypes, canonicalize_event_type
from nextpick.data.chunked_frames import ChunkedFrame
from nextpick.data.session_chunks import POSITION, group_into_sessions

ORDER_EVENT_TYPE = "purchase"
ORDER_REQUIREMENT = "an order of two or more items: purchase events that share an order_id, or else a session"
REFUND_TYPES = "refund", "return"

_ORDER_KEY = pl.struct("order_id", pl.when(pl.col("order_id").is_null()).then("session"))
_ORDER_ID = pl.col("session").cast(pl.String)


def build_orders(sessions: pl.DataFrame, event_types: EventTypes) -> pl.DataFrame:
    """Return one row for each item of each order, with the columns of `sessions`, the result of `sessionize`.

    Each order is an anonymous session, numbered from 0 by its start. Applying this twice changes nothing.
    """
    lines = _select_order_lines(sessions, event_types).sort("moment", maintain_order=True).with_row_index("line")
    return (
        lines.with_columns(session=pl.col("line").min().over("order_key").rank("dense").cast(pl.Int64) - 1)
        .unique(["session", "item_id"], keep="first", maintain_order=True)
        .sort("session", maintain_order=True)
        .with_columns(order_id=_ORDER_ID, session_id=_ORDER_ID, event_type=pl.lit(ORDER_EVENT_TYPE))
        .with_columns(pl.lit(None, sessions.schema[name]).alias(name) for name in ("user_id", "event_id", "rating"))
        .select(sessions.columns)
    )


def build_order_chunks(sessions: ChunkedFrame, event_types: EventTypes) -> ChunkedFrame:
    """Return `build_orders` of all `sessions`. The lines of one order may be in several chunks of them."""
    build_chunk = partial(build_orders, event_types=event_types)
    orders = group_into_sessions(sessions.with_row_index(POSITION), _ORDER_KEY, build_chunk, ["moment"])
    return orders.map_chunks(lambda chunk: chunk.with_columns(order_id=_ORDER_ID, session_id=_ORDER_ID)).materialize()


def select_multi_item_orders(orders: pl.DataFrame) -> pl.DataFrame:
    """Return the distinct items of those `orders` that have several. Merged variants are one item."""
    return orders.unique(["session", "item_id"], maintain_order=True).filter(pl.col("session").is_duplicated())


def _select_order_lines(sessions: pl.DataFrame, event_types: EventTypes) -> pl.DataFrame:
    """Return the purchases that their own order does not refund in full, with the column `order_key`."""
    meanings = {name: event_types.get_meaning(name) for name in sessions["event_type"].unique()}
    event_type, quantity = pl.col("event_type"), pl.col("quantity")
    is_purchase = event_type.is_in([name for name, meaning in meanings.items() if meaning.is_purchase])
    refund_types = [name for name in meanings if canonicalize_event_type(name) in REFUND_TYPES]
    # An export of order lines may have no event types, so its rows have the default one.
    plain_types = [name for name, meaning in meanings.items() if meaning.level and not meaning.is_feedback]
    is_untyped_line = event_type.is_in(plain_types) & pl.col("order_id").is_not_null()
    events = sessions.filter(is_purchase | is_untyped_line | event_type.is_in(refund_types))
    events = events.with_columns(order_key=_ORDER_KEY.rank("dense"))
    is_refund = event_type.is_in(refund_types) | (quantity < 0).fill_null(False)
    events = events.filter(is_purchase | is_refund | ~is_purchase.any().over("order_key"))
    signed_quantity = pl.when(is_refund).then(-quantity.abs().fill_null(inf)).otherwise(quantity.fill_null(1))
    return events.filter(~is_refund & (signed_quantity.sum().over("order_key", "item_id") > 0))

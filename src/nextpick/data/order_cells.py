"""Reads the order columns of event files: their usual names, and amounts as spreadsheets write them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import polars as pl

from nextpick.config.event_types import canonicalize_event_type
from nextpick.data.tables import Table
from nextpick.records.events import AMOUNT_FORMAT, MAX_AMOUNT, ORDER_EVENT_TYPES
from nextpick.records.mapping import LINE_COUNT, UNIT_PRICE, FieldPath
from nextpick.records.placeholders import PLACEHOLDER_IDS
from nextpick.records.values import normalize_price

# The first of these columns that a file has is read. `total` and `amount` are absent: they may repeat an order's total.
ORDER_COLUMN_NAMES = {
    "order_id": ("order_id", "order_number", "order_no", "transaction_id", "invoice_id", "invoice_no", "invoice"),
    "quantity": ("quantity", "qty", "item_quantity", "lineitem_quantity"),
    "value": ("value", "revenue", "item_revenue", "line_revenue", "line_value", "line_total", "line_amount"),
    UNIT_PRICE: (UNIT_PRICE, "price", "item_price", "lineitem_price"),
}

# A minus sign before the currency mark, or the parentheses of accounting formats.
_NEGATIVE_AMOUNT = re.compile(r"'?[-\u2212](.+)|\((.+)\)")


class OrderAmounts(NamedTuple):
    quantity: pl.Series
    value: pl.Series
    errors: list[pl.Series]  # each has the message of every row that it rejects, and null for the others


def find_order_columns(table: Table, field_paths: Mapping[str, list[FieldPath]]) -> dict[str, list[FieldPath]]:
    """Return the paths of the order fields that `field_paths` lacks, which are empty if `table` has no such column.

    A column that `field_paths` reads, such as `value` for the rating, has only that meaning.
    """
    used_paths = {path for paths in field_paths.values() for path in paths}
    order_paths = {}
    for name in ORDER_COLUMN_NAMES.keys() - field_paths.keys():
        matches = (
            [path for path in table.resolve_paths(each) if path not in used_paths] for each in ORDER_COLUMN_NAMES[name]
        )
        order_paths[name] = next(filter(None, matches), [])
    return order_paths


def parse_order_amounts(rows: pl.DataFrame) -> OrderAmounts:
    """Convert the amounts of `rows`, which are text. The rules are those of `parse_amount`, which reads records."""
    event_types = rows["event_type"].drop_nulls().unique()
    order_types = [name for name in event_types if canonicalize_event_type(name) in ORDER_EVENT_TYPES]
    is_order_line = rows["order_id"].is_not_null() | rows["event_type"].is_in(order_types)
    cells = rows.select("quantity", "value", pl.when(is_order_line & rows["value"].is_null()).then(UNIT_PRICE))
    cells = cells.select(pl.when(~pl.col(name).is_in(list(PLACEHOLDER_IDS))).then(name) for name in cells.columns)
    amounts = {column.name: _parse_amounts(column) for column in cells}
    errors = [
        pl.select(
            pl.when(is_order_line & amounts[column.name].is_null()).then(
                pl.format(f"cannot read {column.name} '{{}}'. Expected {AMOUNT_FORMAT}", column.str.head(60))
            )
        ).to_series()
        for column in cells
        if amounts[column.name].null_count() > column.null_count()
    ]
    quantity, value = amounts["quantity"], amounts["value"] / rows[LINE_COUNT].cast(pl.Int64).fill_null(1)
    return OrderAmounts(quantity, value.fill_null(amounts[UNIT_PRICE] * quantity.fill_null(1)), errors)


def _parse_amounts(cells: pl.Series) -> pl.Series:
    amounts = cells.cast(pl.Float64, strict=False)
    if formatted := {
        text: _parse_formatted_amount(text) for text in cells.filter(amounts.is_null()).drop_nulls().unique()
    }:
        amounts = amounts.fill_null(cells.replace_strict(formatted, default=None, return_dtype=pl.Float64))
    return amounts.set(~(amounts.abs() <= MAX_AMOUNT).fill_null(False), None)


def _parse_formatted_amount(text: str) -> float | None:
    """Convert an amount such as `1.234,50 €`, `-$12.50` or `(12.50)`, or return None."""
    negative = _NEGATIVE_AMOUNT.fullmatch(text)
    with suppress(ValueError):
        return -float(normalize_price(negative[1] or negative[2])) if negative else float(normalize_price(text))
    return None

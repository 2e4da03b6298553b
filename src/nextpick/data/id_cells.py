"""Validates the id columns of event files, and expands cells that hold a list of item ids."""

import polars as pl

from nextpick.records.events import ID_FIELDS, MAX_ID_LENGTH
from nextpick.records.mapping import LINE_COUNT
from nextpick.records.placeholders import get_placeholders

_ELEMENT = r"""(?:-?\d+(?:\.\d+)?|"[^"\\]*"|'[^'\\]*')"""
# A list of numbers or quoted strings, as JSON, Python, NumPy and PostgreSQL print it.
_LIST = rf"^[\[{{]\s*(?:{_ELEMENT}(?:[\s,]+{_ELEMENT})*)?\s*[\]}}]$"
_OTHER_LIST = r"""^\[(.*,.*|["\[{].*)\]$|^\{.*,.*\}$"""
_ROUNDED_NUMBER = r"^\d(\.\d+)?[eE]\+\d\d$"


def expand_item_lists(rows: pl.DataFrame) -> pl.DataFrame:
    """Return `rows` with one row for each element of an item_id such as `[11, 12]`. An empty list gives a null id."""
    if not _may_hold_lists(rows["item_id"]):
        return rows
    item_id = pl.col("item_id")
    elements = item_id.str.extract_all(_ELEMENT).list.eval(
        pl.element().str.replace(r"""(?s)^["'](.*)["']$""", "$1").str.strip_chars()
    )
    lists = pl.when(item_id.str.contains(_LIST)).then(elements).otherwise(pl.concat_list(item_id))
    return rows.with_columns(lists.list.len().alias(LINE_COUNT), item_id=lists).explode(
        "item_id", empty_as_null=True, keep_nulls=True
    )


def clear_placeholders(cells: pl.Expr, field_name: str) -> pl.Expr:
    """Return `cells` with null for each placeholder of `field_name`, such as `undefined`."""
    return pl.when(~cells.is_in(list(get_placeholders(field_name)))).then(cells)


def clear_placeholder_ids(rows: pl.DataFrame) -> pl.DataFrame:
    names = [name for name in ID_FIELDS if get_placeholders(name) and rows[name].count()]
    return rows.with_columns(clear_placeholders(pl.col(name), name) for name in names)


def build_id_errors(rows: pl.DataFrame) -> list[pl.Expr]:
    """Return expressions that give the error message of each invalid id of `rows`, and null for a valid one."""
    errors: list[pl.Expr] = []
    for name in ID_FIELDS:
        cells = pl.col(name)
        distinct = rows[name].unique() if name == "event_type" else rows[name]
        if (distinct.str.len_bytes() > MAX_ID_LENGTH).any() or distinct.str.contains_any(["\0", "+"]).any():
            limit_message = f"{name} must have at most {MAX_ID_LENGTH} characters and no NUL"
            rounding_message = f"{name} '{{}}' has lost digits to rounding. Export the column as text"
            errors += [
                pl.when((cells.str.len_chars() > MAX_ID_LENGTH) | cells.str.contains("\0")).then(pl.lit(limit_message)),
                pl.when(cells.str.contains(_ROUNDED_NUMBER)).then(pl.format(rounding_message, cells)),
            ]
        if name in ("item_id", "event_type") and _may_hold_lists(distinct):
            list_message = f"{name} '{{}}' is a list. Write one row for each element, or select a field with --map"
            errors.append(pl.when(cells.str.contains(_OTHER_LIST)).then(pl.format(list_message, cells.str.head(60))))
    return errors


def _may_hold_lists(cells: pl.Series) -> bool:
    return bool(cells.str.starts_with("[").any() or cells.str.starts_with("{").any())

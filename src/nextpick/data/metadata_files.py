"""Reads files of items, of users, and of the links between users."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise
from typing import Any, Literal

import msgspec

from nextpick.data.event_files import EventFile
from nextpick.data.product_exports import ID_COLUMNS, ProductLayout, Row, detect_layout
from nextpick.data.tables import ParsedRow, Table
from nextpick.data.variant_rows import VariantMerger
from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent, parse_json
from nextpick.records.mapping import CONTEXT_PREFIX, FieldPath, resolve_path
from nextpick.records.metadata import FIELD_TYPES, LIST_FIELDS, EntityType, Metadata, SideFeatures, validate_metadata
from nextpick.records.placeholders import normalize_item_id
from nextpick.records.values import normalize_number, normalize_price

RowType = Literal[EntityType, "link"]
_ID_FIELDS = {"item": ("item_id",), "user": ("user_id",), "link": ("user_id", "friend_id")}
_FieldPaths = dict[str, list[FieldPath]]
_MAX_EXACT_FLOAT = 2**53
_ROUNDED_ID = re.compile(r"\d\.\d+[eE]\+\d\d")
_PRICE_FIELD = re.compile(r"(markets\.[^.]+\.)?price")
_TOTAL_ROW = re.compile(r"(grand )?totals?( \(.*\))?:?[\d\s.,-]*", re.IGNORECASE)


def read_side_features(items: EventFile | None, users: EventFile | None, links: EventFile | None) -> SideFeatures:
    """A later row replaces an earlier one with the same id. Links are directed, and extend a user's `friends`."""

    def read_rows(file: EventFile | None, row_type: RowType) -> Iterator[Metadata]:
        # A command's --columns apply only to its event file, and its --map may apply to any of its files.
        return read_metadata(replace(file, columns=(), optional_fields=file.mapping), row_type) if file else iter(())

    side_features = SideFeatures(
        {item["item_id"]: item for item in read_rows(items, "item")},
        {user["user_id"]: user for user in read_rows(users, "user")},
    )
    for link in read_rows(links, "link"):
        user = side_features.users.setdefault(link["user_id"], {"user_id": link["user_id"]})
        user.setdefault("friends", []).extend(link["friends"])
    for user in side_features.users.values():
        if "friends" in user:
            user["friends"] = list(dict.fromkeys(user["friends"]))
    return side_features


def read_metadata(file: EventFile, row_type: RowType) -> Iterator[Metadata]:
    """Yield the metadata of each row of `file`, and raise `NextpickError` at the first invalid row."""
    line_number = 0
    for line_number, metadata, error in validate_metadata_rows(file, row_type):
        if error:
            raise NextpickError(f"{file.path}, {file.describe_line(line_number)}: {error}.")
        if metadata:
            yield metadata
    if not line_number:
        raise NextpickError(f"{file.path} holds no {row_type}s.")


def validate_metadata_rows(file: EventFile, row_type: RowType) -> Iterator[ParsedRow]:
    """Yield each row's metadata or error. A link is converted to a user with one friend.

    The variant rows of a product export are yielded as one item. Each row merged away has neither metadata nor error.
    """
    id_field = _ID_FIELDS[row_type][0]
    header_names = id_field, file.mapping.get(id_field) or (ID_COLUMNS if row_type == "item" else "")
    with file.open_table(header_names) as table:
        layout = detect_layout(table) if row_type == "item" else ProductLayout(table)
        converter = _RowConverter(file, table, row_type, layout)
        id_columns: list[object] = [path[0] for path in converter.field_paths.get("item_id", ())]
        rows = table.iter_records(id_columns, converter.json_columns)
        rows = layout.prepare_rows(_drop_total_row(rows) if table.separator else rows)
        if row_type == "item" and layout.has_variant_rows(id_columns):
            yield from _merge_variant_rows(rows, converter, layout)
        else:
            yield from map(converter.convert_row, rows)


class _RowConverter:
    """Converts the rows of `table` to metadata. A mapped field overrides the value that `layout` gives it."""

    def __init__(self, file: EventFile, table: Table, row_type: RowType, layout: ProductLayout) -> None:
        self._row_type, self._layout, self._separator = row_type, layout, table.separator
        self._mapped_paths = _resolve_mapped_paths(file, table)
        self._default_paths = _resolve_default_paths(table, row_type, layout, self._mapped_paths)
        self.field_paths = self._default_paths | self._mapped_paths
        for name in _ID_FIELDS[row_type]:
            if name not in self.field_paths:
                raise table.build_missing_column_error(name, name)
        used_columns = _list_columns(self.field_paths)
        self._copied_fields: dict[str, str] = {}  # by column
        self._attribute_names = {
            column: layout.get_attribute_name(column)
            for column in table.column_names
            if column not in used_columns and column.isprintable()
        }
        # Most fields are one whole column, which is faster to copy than to resolve as a path.
        for name, paths in list(self._default_paths.items()):
            if len(paths) == len(paths[0]) == 1 and type(column := paths[0][0]) is str:
                self._copied_fields[column] = name
                del self._default_paths[name]
        self.json_columns = {
            str(path[0])
            for name, paths in self.field_paths.items()
            for path in paths
            if len(path) > 1 or name in LIST_FIELDS
        }

    def convert_row(self, parsed_row: ParsedRow) -> ParsedRow:
        if not (row := parsed_row.record):
            return parsed_row
        record = {name: row[column] for column, name in self._attribute_names.items() if column in row}
        if self._separator and self._row_type == "item":
            _parse_array_cells(record)
        for column, name in self._copied_fields.items():
            if (value := row.get(column)) is not None and value != "":
                record[name] = value
        for name, paths in self._default_paths.items():
            if (value := _resolve_value(row, paths)) is not None:
                record[name] = value
        try:
            self._layout.derive_fields(row, record)
            for name, paths in self._mapped_paths.items():
                record[name] = _resolve_value(row, paths)
            return ParsedRow(parsed_row.line_number, _validate_record(record, self._row_type, self._separator))
        except BadEvent as error:
            return ParsedRow(parsed_row.line_number, None, str(error))

    def get_item_id(self, row: Row) -> str | None:
        item_id = _resolve_value(row, self.field_paths["item_id"])
        return None if item_id is None else str(_restore_integer(item_id))

    def copy_item_id(self, source_row: Row, row: Row) -> None:
        row.update({str(path[0]): source_row.get(str(path[0])) for path in self.field_paths["item_id"]})


def _merge_variant_rows(
    rows: Iterator[ParsedRow], converter: _RowConverter, layout: ProductLayout
) -> Iterator[ParsedRow]:
    merger = VariantMerger()
    for parsed_row in rows:
        row, merged_row = parsed_row.record or {}, ParsedRow(parsed_row.line_number, None)
        parent_row, has_own_id = layout.get_parent_row(row), converter.get_item_id(row) is not None
        if not has_own_id and parent_row:
            converter.copy_item_id(parent_row, row)
        elif not has_own_id and row and layout.is_image_row(row):
            yield merged_row
            continue
        line_number, variant, _ = converted_row = converter.convert_row(parsed_row)
        if variant is None:
            yield converted_row
            continue
        if parent_row and (parent_id := converter.get_item_id(parent_row)):
            merger.update_parent(parent_id, variant)
            variant.setdefault("group_id", parent_id)
        if not has_own_id or merger.add_variant(line_number, variant):
            yield merged_row
    yield from merger.iter_items()


def _resolve_mapped_paths(file: EventFile, table: Table) -> _FieldPaths:
    field_paths = {}
    for name, source in file.mapping.items():
        if name.startswith(CONTEXT_PREFIX):
            continue
        if paths := table.resolve_paths(source):
            field_paths[name] = paths
        elif name not in file.optional_fields:
            raise table.build_missing_column_error(source, name)
    return field_paths


def _resolve_default_paths(
    table: Table, row_type: RowType, layout: ProductLayout, mapped_paths: _FieldPaths
) -> _FieldPaths:
    """Return the paths of each unmapped field, among the columns that no earlier field uses."""
    field_paths: _FieldPaths = {}
    standard_names = () if row_type == "link" else (*FIELD_TYPES, *layout.default_sources)
    for name in dict.fromkeys([*_ID_FIELDS[row_type], *standard_names]):
        used_columns = _list_columns(mapped_paths | field_paths)
        for source in () if name in mapped_paths else (name, layout.default_sources.get(name, name)):
            if paths := [path for path in table.resolve_paths(source) if path[0] not in used_columns]:
                field_paths.setdefault(name, paths)
    return field_paths


def _list_columns(field_paths: _FieldPaths) -> set[object]:
    return {path[0] for paths in field_paths.values() for path in paths}


def _resolve_value(row: Row, paths: list[FieldPath]) -> Any:
    for path in paths:
        if (value := resolve_path(row, path)) is not None:
            return value
    return None


def _parse_array_cells(record: Metadata) -> None:
    """Replace each JSON array in `record` with its list. Other text in brackets remains text."""
    for name, cell in record.items():
        if type(cell) is str and cell[:1] == "[":
            with suppress(msgspec.DecodeError, BadEvent):
                record[name] = parse_json(cell)


def _drop_total_row(rows: Iterator[ParsedRow]) -> Iterator[ParsedRow]:
    """Drop the last row if it is a spreadsheet's summary: the word Total and numbers."""
    for row, next_row in pairwise(chain(rows, [ParsedRow(0, None)])):
        if next_row.line_number or not row.record or not _TOTAL_ROW.fullmatch(" ".join(map(str, row.record.values()))):
            yield row


def _restore_integer(value: Any) -> Any:
    """Undo a dataframe's conversion of integer ids to floats, which it makes if their column has missing values."""
    return int(value) if isinstance(value, float) and value.is_integer() and value < _MAX_EXACT_FLOAT else value


def _validate_record(record: dict[str, Any], row_type: RowType, separator: str) -> Metadata:
    for name in _ID_FIELDS[row_type]:
        record[name] = entity_id = _restore_integer(record.get(name))
        if entity_id is None:
            raise BadEvent(f"{name} is empty")
        if _ROUNDED_ID.fullmatch(str(entity_id)):
            raise BadEvent(f"{name} '{entity_id}' was rounded as a number. Export the column as text")
    if row_type == "link":
        return validate_metadata({"user_id": record["user_id"], "friends": [record["friend_id"]]}, "user")
    if row_type == "item" and normalize_item_id(str(record["item_id"])) is None:
        raise BadEvent(f"item_id is the placeholder {record['item_id']!r}")
    # A file with semicolons often comes from a locale in which a point is the thousands separator.
    for name in filter(_PRICE_FIELD.fullmatch, list(record)) if separator == ";" else ():
        if type(price := record[name]) is str:
            record[name] = normalize_price(price, is_point_ambiguous=True)
    for name in ("lat", "lon") if separator else ():
        if type(cell := record.get(name)) is str:
            record[name] = normalize_number(cell)
    return validate_metadata(record, row_type)

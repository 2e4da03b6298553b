"""Opens delimited text, JSON Lines, Parquet and workbooks as tables. The format is detected from the content."""

import csv
import logging
import re
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import polars as pl

from nextpick.data import delimited_text, file_decoding, xml_feeds
from nextpick.data.delimited_text import LINE_COLUMN as LINE_COLUMN
from nextpick.data.delimited_text import OVERFLOW_COLUMN, Layout
from nextpick.data.file_parts import PART_LINE_STRIDE, list_parts, parse_partition_values
from nextpick.errors import NextpickError
from nextpick.records.events import BadEvent, parse_json
from nextpick.records.mapping import FieldPath, JoinedPath, parse_path, split_alternatives, split_joined_paths
from nextpick.records.placeholders import PLACEHOLDER_IDS

log = logging.getLogger(__name__)

NULL_VALUES = "", "NA", "NULL", r"\N"
CHUNK_ROWS = 500_000
CHUNK_RECORDS = 20_000
_INTEGER_ID = r"^-?(0|[1-9]\d*)(\.0)?$"
_READ_ERRORS = OSError, ValueError, csv.Error, pl.exceptions.PolarsError, *file_decoding.DECOMPRESSION_ERRORS
_JSON_ARRAY = re.compile(r"\s*\[\s*\{")
_JSON_LINES = re.compile(r'\s*(\{|[^\n]*\n\{ *"[^"])')  # An invalid first line matches too, so that it is reported.
_CODE_FENCE = re.compile(r"(`{3,}|~{3,})\w*")
_TABLE_RULE = re.compile(r"(:?-{3,}:?[+|]?)+")  # below the header, in Markdown and in the output of SQL shells


class ParsedRow(NamedTuple):
    """A row of a file, with either its `record` or the `error` that makes it invalid."""

    line_number: int
    record: dict[str, Any] | None
    error: str | None = None


@dataclass(frozen=True)
class ReadOptions:
    """The values of the flags of the same names. An empty value is detected from the content."""

    encoding: str = ""
    separator: str = ""
    sheet: str = ""
    time_format: str = ""


class _Part(NamedTuple):
    path: Path
    decoded_path: Path  # uncompressed, and in UTF-8 if it is text
    column_names: list[str]
    rows: pl.LazyFrame | None = None
    layout: Layout | None = None


@dataclass
class Table:
    path: Path
    column_names: list[str]
    rows: pl.LazyFrame | None  # the columns and LINE_COLUMN; None for JSON Lines, which is read only as records
    separator: str  # empty unless the file is delimited text or a workbook
    _parts: dict[int, _Part]  # by the offset of their line numbers
    _is_integer_column: dict[str, bool] = field(default_factory=dict)

    def resolve_paths(self, source: str) -> list[FieldPath]:
        """Return the alternative paths of `source` that start at a column, ignoring its case and punctuation."""
        paths: list[FieldPath] = []
        for text in [source] if source in self.column_names else split_alternatives(source):
            if text not in self.column_names and len(operands := split_joined_paths(text)) > 1:
                operand_paths = [self.resolve_paths(operand) for operand in operands]
                if all(operand_paths):
                    paths.append((JoinedPath(tuple(alternatives[0] for alternatives in operand_paths)),))
                    continue
            for root, *steps in (text,), parse_path(text):
                matches = [name for name in self.column_names if _normalize_name(name) == _normalize_name(str(root))]
                if root == text and text.endswith("]") and text not in matches:
                    continue
                if len(matches) > 1 and self.rows is not None:
                    raise NextpickError(f"{self.path} has {len(matches)} columns named {root}. Rename all but one.")
                if matches:
                    paths += [(name, *steps) for name in matches]
                    break
        return paths

    def build_missing_column_error(self, column: str, field: str) -> NextpickError:
        return NextpickError(
            f"{self.path} has no {column} column; it has {', '.join(filter(str.isprintable, self.column_names))}.\n"
            f"Set it with --map {field}=COLUMN, or with --columns if the file has no header."
        )

    def select_text(self, column: str, is_item_id: bool = False, dates_as_text: bool = False) -> pl.Expr:
        """Return `column` as strings, with null for a missing value. NULL_VALUES such as NA are valid item ids."""
        assert self.rows is not None
        cells, dtype = pl.selectors.by_name(column).as_expr(), self.rows.collect_schema()[column]
        if self.separator:
            cells = cells.str.strip_chars()
            return pl.when(~cells.is_in([""] if is_item_id else NULL_VALUES)).then(cells)
        if dtype == pl.Struct:
            return pl.when(cells.is_not_null()).then(cells.struct.json_encode())
        if dtype in (pl.List, pl.Array):
            return pl.struct(cells.alias("list")).struct.json_encode().str.extract(r'^\{"list":(\[.*\])\}$')
        if dtype in (pl.Datetime, pl.Date) and not dates_as_text:
            return (cells.dt.epoch("us") / 1e6).cast(pl.String)
        if dtype.is_float():
            # A dataframe saves a column of integer ids as floats if it has missing values.
            return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
        return cells.cast(pl.String).replace("", None)

    def iter_frames(
        self, columns: Collection[str], id_columns: Collection[object], chunk_size: int
    ) -> Iterator[pl.DataFrame]:
        """Yield `columns` and LINE_COLUMN. In `id_columns`, integers that a dataframe saved as floats are restored."""
        assert self.rows is not None
        text_id_columns = [
            name for name in columns if name in id_columns and self.rows.collect_schema()[name] == pl.String
        ]
        selected_columns = pl.selectors.by_name(LINE_COLUMN, *columns, *([OVERFLOW_COLUMN] if self.separator else []))
        for frame in self.rows.select(selected_columns).collect_batches(chunk_size=chunk_size):
            if self.separator and (frame.drop_in_place(OVERFLOW_COLUMN).drop_nulls().str.strip_chars() != "").any():
                _raise_at_malformed_line(self._parts.values())
            for name in text_id_columns:
                if frame[name].str.ends_with(".0").any() and self._has_only_integers(name):
                    frame = frame.with_columns(frame[name].str.strip_suffix(".0"))
            yield frame

    @cached_property
    def blank_lines(self) -> pl.Series:
        """The numbers of the lines that have only separators and white space."""
        assert self.rows is not None
        if not self.separator:
            return pl.Series(dtype=pl.Int64)
        is_blank = pl.all_horizontal(pl.selectors.string().as_expr().str.strip_chars().fill_null("") == "")
        return self.rows.filter(is_blank).select(LINE_COLUMN).collect(engine="streaming").to_series()

    def iter_records(
        self, item_id_columns: Collection[object], json_columns: Collection[str], id_columns: Collection[object] = ()
    ) -> Iterator[ParsedRow]:
        """Yield each non-empty row. A JSON object or array in one of `json_columns` is parsed.

        Each column whose name ends in `id` counts as one of the `id_columns` of `iter_frames`.
        """
        rows = self._iter_json_lines() if self.rows is None else self._iter_rows(item_id_columns, id_columns)
        for row in _drop_markup_rows(rows) if self.separator else rows:
            if record := row.record:
                for name in json_columns:
                    if isinstance(cell := record.get(name), str) and cell.startswith(("{", "[")):
                        try:
                            record[name] = parse_json(cell)
                        except (msgspec.DecodeError, BadEvent) as error:
                            row = ParsedRow(row.line_number, None, f"cannot read {name}: {error}")
                            break
            if row.record or row.error:
                yield row

    def _has_only_integers(self, column: str) -> bool:
        """Return whether each id in `column` is an integer such as `7` or `7.0`. In `1.0, 1.1` the suffix is data."""
        assert self.rows is not None
        if column not in self._is_integer_column:
            cells = self.select_text(column)
            is_integer = cells.str.contains(_INTEGER_ID) | cells.is_in([*PLACEHOLDER_IDS, column])
            self._is_integer_column[column] = self.rows.select(is_integer.all()).collect(engine="streaming").item()
        return self._is_integer_column[column]

    def _iter_rows(self, item_id_columns: Collection[object], id_columns: Collection[object]) -> Iterator[ParsedRow]:
        id_columns = {
            *item_id_columns,
            *id_columns,
            *(name for name in self.column_names if _normalize_name(name).endswith("id")),
        }
        text_columns = self.column_names if self.separator else []
        cells = [self.select_text(name, name in item_id_columns) for name in text_columns]
        for frame in self.iter_frames(self.column_names, id_columns, CHUNK_RECORDS):
            frame = frame.with_columns(*cells, pl.selectors.float().fill_nan(None))
            for row in msgspec.to_builtins(frame.to_dicts()):
                yield ParsedRow(row.pop(LINE_COLUMN), {name: value for name, value in row.items() if value is not None})

    def _iter_json_lines(self) -> Iterator[ParsedRow]:
        for line_offset, part in self._parts.items():
            partition_values = parse_partition_values(self.path, part.path)
            with part.decoded_path.open(encoding="utf-8-sig") as lines:
                for line_number, line in enumerate(lines, line_offset + 1):
                    if line.strip():
                        row = _parse_json_line(line_number, line)
                        has_partition = partition_values and row.record
                        yield row._replace(record=partition_values | (row.record or {})) if has_partition else row


@contextmanager
def open_table(
    path: Path, header_names: Collection[str], columns: Sequence[str] = (), options: ReadOptions | None = None
) -> Iterator[Table]:
    """Open a file, a directory or a glob pattern as one table.

    The header of each part is the line with one of `header_names`; `columns` replaces a missing header.
    """
    sources = [text for source in header_names for text in split_alternatives(source)]
    expected_names = {_normalize_name(str(root)) for text in sources for root in (text, parse_path(text)[0])}

    def is_header(cells: Sequence[str]) -> bool:
        return not expected_names.isdisjoint(map(_normalize_name, cells))

    with tempfile.TemporaryDirectory() as directory:
        parts = {}
        for index, part_path in enumerate(list_parts(path)):
            with _translate_read_errors(part_path):
                temp_path = Path(directory, str(index))
                if part := _open_part(part_path, temp_path, is_header, columns, options or ReadOptions()):
                    parts[index * PART_LINE_STRIDE] = part
        if not parts:
            raise NextpickError(f"{path} is empty.")
        with _translate_read_errors(path):
            try:
                yield _concatenate_parts(path, parts)
            except pl.exceptions.PolarsError:
                _raise_at_malformed_line(parts.values())
                raise


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        line = error.object[: error.start].rpartition(b"\n")[2][-60:] + error.object[error.start : error.end]
        raise NextpickError(f"Cannot read {path} as {error.encoding}, at {line!r}. Set --encoding.") from None
    except _READ_ERRORS as error:
        raise NextpickError(f"Cannot read {path}: {str(error).partition('\n')[0]}") from None


def _raise_at_malformed_line(parts: Collection[_Part]) -> None:
    """Read delimited `parts` again line by line, because the errors of Polars name neither a part nor a line."""
    for part in parts:
        with _translate_read_errors(part.path):
            for _ in delimited_text.iter_records(part.decoded_path, part.layout) if part.layout else ():
                pass


def _open_part(
    path: Path,
    temp_path: Path,
    is_header: Callable[[Sequence[str]], bool],
    columns: Sequence[str],
    options: ReadOptions,
) -> _Part | None:
    """Open one file, or return None if it is blank. Converted copies are written to `temp_path` plus a suffix."""
    decoded_path, separator = file_decoding.decompress_file(path, temp_path), options.separator
    head = file_decoding.read_head(decoded_path)
    if head.startswith(b"PAR1"):
        rows = pl.scan_parquet(decoded_path, glob=False, hive_partitioning=False)
        return _Part(path, decoded_path, rows.collect_schema().names(), rows.with_row_index(LINE_COLUMN, 1))
    text_path = temp_path.with_suffix(".txt")
    if xml_feeds.is_xml(head):
        xml_feeds.convert_feed_to_json_lines(decoded_path, text_path)
        return _Part(path, text_path, _collect_json_keys(text_path))
    if head.startswith(file_decoding.WORKBOOK_SIGNATURES):
        decoded_path, separator = (
            file_decoding.convert_workbook(decoded_path, options.sheet, is_header, text_path),
            "\t",
        )
    else:
        encoding = options.encoding or file_decoding.detect_encoding(decoded_path)
        if not options.encoding and not encoding.startswith("utf"):
            log.warning("%s is not UTF-8, and is read as %s. If that is wrong, set --encoding", path, encoding)
        decoded_path = file_decoding.transcode_file(decoded_path, encoding, text_path)
    if not (text := file_decoding.read_head(decoded_path).decode("utf-8-sig", "replace")).strip():
        return None
    if _JSON_ARRAY.match(text):
        raise NextpickError(f"{path} is one JSON array. Convert it to JSON Lines, as `jq -c '.[]'` does.")
    if _JSON_LINES.match(text):
        return _Part(path, decoded_path, _collect_json_keys(decoded_path))
    layout = delimited_text.detect_layout(path, text, is_header, columns, separator)
    rows = delimited_text.scan_rows(decoded_path, layout, temp_path.with_suffix(".csv"))
    return _Part(path, decoded_path, layout.column_names, rows, layout)


def _concatenate_parts(path: Path, parts: dict[int, _Part]) -> Table:
    """Return the table of `parts`. A part may lack some columns of the widest one, as after a schema change."""
    widest = max(parts.values(), key=lambda part: len(part.column_names))
    column_names: dict[str, None] = {}
    frames = []
    for line_offset, part in parts.items():
        has_same_format = (part.rows is None, part.layout is None) == (widest.rows is None, widest.layout is None)
        if not has_same_format or (part.rows is not None and not {*part.column_names} <= {*widest.column_names}):
            raise NextpickError(
                f"{part.path} and {widest.path} differ in their format or columns. Select the parts of one table "
                "with a quoted pattern such as 'export/events-*.csv', and set --columns if they have no header."
            )
        partition_values = parse_partition_values(path, part.path)
        column_names |= dict.fromkeys([*part.column_names, *partition_values])
        if part.rows is not None:
            has_cells = pl.any_horizontal(pl.selectors.by_name(part.column_names).as_expr().is_not_null())
            partition_columns = [
                pl.when(has_cells).then(pl.lit(value, pl.String)).alias(name)
                for name, value in partition_values.items()
                if name not in part.column_names
            ]
            frames.append(part.rows.with_columns(pl.col(LINE_COLUMN).cast(pl.Int64) + line_offset, *partition_columns))
    rows = pl.concat(frames, how="diagonal_relaxed") if frames else None
    return Table(path, list(column_names), rows, widest.layout.separator if widest.layout else "", parts)


def _drop_markup_rows(rows: Iterator[ParsedRow]) -> Iterator[ParsedRow]:
    """Drop table rules and the closing code fence of pasted text. A row after that fence in its part is invalid."""
    fenced_part_index = None
    for row in rows:
        if not (record := row.record):
            continue
        first_cell, part_index = str(next(iter(record.values()))), row.line_number // PART_LINE_STRIDE
        if len(record) == 1 and _CODE_FENCE.fullmatch(first_cell):
            fenced_part_index = part_index
        elif part_index == fenced_part_index:
            yield ParsedRow(row.line_number, None, "the row follows a Markdown code fence. Keep only the table")
        elif "---" not in first_cell or not all(_TABLE_RULE.fullmatch(str(cell)) for cell in record.values()):
            yield row


def _normalize_name(name: str) -> str:
    """Map column names such as `Item ID`, `ItemId` and `item_id` to the same string."""
    return "".join(filter(str.isalnum, name.partition("\0")[0].lower()))


def _parse_json_line(line_number: int, line: str) -> ParsedRow:
    try:
        return ParsedRow(line_number, parse_json(line, dict))
    except BadEvent as error:
        return ParsedRow(line_number, None, str(error))
    except msgspec.DecodeError as error:
        return ParsedRow(line_number, None, f"expected one JSON object on the line. {error}")


def _collect_json_keys(path: Path) -> list[str]:
    """Return the top-level keys of every line, because an optional field may first appear on any of them."""
    keys: dict[str, msgspec.Raw] = {}
    decode = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
    with path.open(encoding="utf-8-sig") as lines:
        for line in lines:
            with suppress(msgspec.DecodeError, RecursionError):
                keys |= decode(line)
    if not keys:
        raise ValueError("no line is a complete JSON object")
    return list(keys)

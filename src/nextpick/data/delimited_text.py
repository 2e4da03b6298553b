"""Finds the header and the separator of delimited text, and scans its rows.

Polars reads text that follows RFC 4180. It miscounts rows if a quote is data, as in `12" mix`, so such text is first
rewritten as standard CSV.
"""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import batched, islice, tee
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nextpick.data.file_decoding import MAX_TITLE_LINES, iter_blocks
from nextpick.errors import NextpickError

log = logging.getLogger(__name__)

SEPARATORS = ",", "\t", ";", "|", "::", "\x01", " "
LINE_COLUMN = "\0line"
# The cell after the last column. Polars ignores extra cells if only some columns are selected, so readers check it.
OVERFLOW_COLUMN = "\0overflow"
MAX_CELL_LENGTH = 1 << 24
_UNIT_SEPARATOR = "\x1f"  # replaces a separator of several characters, which the csv module does not support
# The content of a quoted cell: with its inner quotes doubled, or left as they are. The last pattern matches nothing.
_QUOTED_CONTENT_PATTERNS = r'(?:[^"]|"")*', r".*?", r"(?!)"


class Layout(NamedTuple):
    column_names: list[str]
    separator: str
    skip_count: int  # the number of lines above the first row
    line_terminator: str


def detect_layout(
    path: Path, head: str, is_header: Callable[[Sequence[str]], bool], columns: Sequence[str], separator: str
) -> Layout:
    """Return the layout of the file that starts with `head`. `columns` and `separator` apply if they are not empty."""
    lines = list(islice(io.StringIO(head, newline=""), MAX_TITLE_LINES))
    candidates = [
        (cells, line_index, candidate)
        for line_index, line in enumerate(lines)
        for candidate in ([separator] if separator else SEPARATORS)
        if any(cells := [cell.strip() for cell in _parse_record([line], candidate, strict=False)])
    ]

    def score_header(candidate: tuple[list[str], int, str]) -> tuple[bool, bool, int]:
        """Prefer a line that matches `columns` or is a header, then any separator to a space, then the most cells."""
        cells, _, separator = candidate
        return len(cells) == len(columns) if columns else is_header(cells), separator != " ", len(cells)

    if not candidates:
        raise NextpickError(f"{path} is empty.")
    cells, line_index, separator = max(candidates, key=score_header)
    if columns and len(cells) != len(columns):
        raise NextpickError(
            f"--columns names {len(columns)} columns, but {path} has {len(cells)}. Check it, or set --separator."
        )
    if columns and (title_count := sum(bool(line.strip()) for line in lines[:line_index])):
        log.warning("%s: skipped the first %d lines, which do not have %d cells", path, title_count, len(columns))
    names = list(columns or cells)
    names = [f"{name}\0{index}" if not name or name in names[:index] else name for index, name in enumerate(names)]
    skip_count = line_index if columns and not is_header(cells) else line_index + 1
    return Layout(names, separator, skip_count, "\r" if lines[0].endswith("\r") else "\n")


def scan_rows(path: Path, layout: Layout, output_path: Path) -> pl.LazyFrame:
    """Return the text columns, OVERFLOW_COLUMN and LINE_COLUMN. Irregular text is rewritten to `output_path`."""
    schema = dict.fromkeys([*layout.column_names, OVERFLOW_COLUMN], pl.String)
    if _is_standard_csv(path, layout):
        return pl.scan_csv(
            path,
            has_header=False,
            separator=layout.separator,
            skip_lines=layout.skip_count,
            schema=schema,
            eol_char=layout.line_terminator,
            missing_columns="insert",
            raise_if_empty=False,
            glob=False,
        ).with_row_index(LINE_COLUMN, layout.skip_count + 1)
    with output_path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([line_number, *cells, ""] for line_number, cells in iter_records(path, layout))
    numbered_schema = pl.Schema({LINE_COLUMN: pl.Int64, **schema})
    return pl.scan_csv(output_path, has_header=False, schema=numbered_schema, raise_if_empty=False, glob=False)


def iter_records(path: Path, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the cells of each row. Raise ValueError if a row has more cells than columns."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    column_count, line_number = len(layout.column_names), layout.skip_count + 1
    with path.open(encoding="utf-8-sig", newline="") as file:
        (lines,) = tee(islice(file, layout.skip_count, None), 1)
        for line in lines:
            cells, line_count = _read_record(line, lines, layout.separator, column_count)
            if any(map(str.strip, cells[column_count:])):
                raise ValueError(
                    f"line {line_number} has {len(cells)} cells; expected {column_count}. "
                    f"Put quotes around each cell that contains {layout.separator!r}"
                )
            yield line_number, cells[:column_count] + [""] * (column_count - len(cells))
            line_number += line_count


def _is_standard_csv(path: Path, layout: Layout) -> bool:
    """Return whether each line of `path` is one record, with one byte between cells and quotes only around cells."""
    if len(layout.separator.encode()) > 1 or layout.separator == " ":
        return False
    separator = rf"\x{ord(layout.separator):02x}"
    cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"\r\n{separator}]*)'
    pattern = rf"\A\u{{feff}}?{cell}(?:[\r\n{separator}]{cell})*\z"
    blocks = (block.decode(errors="replace") for block in iter_blocks(path) if b'"' in block)
    batches = batched(blocks, 64, strict=False)  # A batch amortizes the compilation of the pattern.
    return all(pl.Series(batch).str.contains(pattern).all() for batch in batches)


def _read_record(line: str, next_lines: Iterator[str], separator: str, column_count: int) -> tuple[list[str], int]:
    """Return the cells and the line count of the record that starts at `line`. `next_lines` is a `tee` iterator."""
    if '"' not in line and separator != " ":
        return line.rstrip("\r\n").split(separator), 1
    continuation_lines: list[str] = []

    def peek_lines() -> Iterator[str]:
        yield line
        for next_line in tee(next_lines, 1)[0]:
            continuation_lines.append(next_line)
            yield next_line

    try:
        cells = _parse_record(peek_lines(), separator, strict=True)
    except csv.Error:
        return _split_line(line, separator, column_count), 1
    if continuation_lines and _are_separate_rows([line, *continuation_lines], separator, column_count):
        return _split_line(line, separator, column_count), 1
    for _ in continuation_lines:
        next(next_lines)
    return cells, 1 + len(continuation_lines)


def _parse_record(lines: Iterable[str], separator: str, strict: bool) -> list[str]:
    if len(separator) == 1:
        return next(csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), [])
    cells = _parse_record((line.replace(separator, _UNIT_SEPARATOR) for line in lines), _UNIT_SEPARATOR, strict)
    return [cell.replace(_UNIT_SEPARATOR, separator) for cell in cells]


def _are_separate_rows(lines: list[str], separator: str, column_count: int) -> bool:
    """Return whether `lines` are whole rows between two stray quotes, and not one record with a multi-line cell."""
    is_prose = separator in ",;" and any(f"{separator} " in line for line in lines[1:])
    cell_counts = (len(_split_line(line, separator, column_count)) for line in lines if line.strip())
    return column_count > 1 and not is_prose and all(count == column_count for count in cell_counts)


def _split_line(line: str, separator: str, column_count: int) -> list[str]:
    """Split a line that has stray quotes, by the strictest quoting rule that gives `column_count` cells."""
    end = f"(?:{re.escape(separator)})"
    readings = (
        [
            unquoted or quoted.replace('""', '"')
            for quoted, unquoted in re.findall(f' *"({content})" *{end}|(.*?){end}', line.rstrip("\r\n") + separator)
        ]
        for content in _QUOTED_CONTENT_PATTERNS
    )
    return min(readings, key=lambda cells: len(cells) != column_count)

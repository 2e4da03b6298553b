"""Converts compressed files, workbooks and text in other encodings to UTF-8 files. The copies are on disk."""

import bz2
import csv
import gzip
import lzma
import shutil
from collections.abc import Callable, Iterator, Sequence
from compression import zstd
from itertools import islice
from pathlib import Path
from typing import Any

BLOCK_BYTES = 1 << 18
MAX_TITLE_LINES = 50
WORKBOOK_SIGNATURES = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
DECOMPRESSION_ERRORS = EOFError, lzma.LZMAError, zstd.ZstdError
_DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh9": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}


def iter_blocks(path: Path) -> Iterator[bytes]:
    """Yield the content of `path` in blocks of about BLOCK_BYTES, each extended to the end of its line."""
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            yield block + file.readline(BLOCK_BYTES)


def read_head(path: Path) -> bytes:
    return next(iter_blocks(path), b"")


def decompress_file(path: Path, output_path: Path) -> Path:
    """Return `path` or, if it is compressed, its uncompressed copy at `output_path`."""
    head = read_head(path)
    for signature, open_compressed in _DECOMPRESSORS.items():
        if head.startswith(signature):
            with open_compressed(path) as source, output_path.open("wb") as target:
                shutil.copyfileobj(source, target)
            return output_path
    return path


def detect_encoding(path: Path) -> str:
    """Return the encoding of the first line of `path` that is not ASCII."""
    lines = (line for block in iter_blocks(path) if not block.isascii() for line in block.splitlines())
    if (line := next((line for line in lines if not line.isascii()), None)) is None:
        return "utf-8"
    from bs4.dammit import UnicodeDammit

    # A line of UTF-16 can end within a code unit, so the sample is padded to an even length.
    sample = line + b"\0" * (len(line) % 2)
    return UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding or "utf-8"


def transcode_file(path: Path, encoding: str, output_path: Path) -> Path:
    """Return `path` if `encoding` is UTF-8, or else its UTF-8 copy at `output_path`."""
    if encoding == "utf-8":
        return path
    with path.open(encoding=encoding, newline="") as source, output_path.open("w", -1, "utf-8", newline="") as target:
        shutil.copyfileobj(source, target)
    return output_path


def convert_workbook(
    path: Path, sheet_name: str, is_header: Callable[[Sequence[str]], bool], output_path: Path
) -> Path:
    """Write one sheet as CSV: `sheet_name`, or else the only sheet with a row that satisfies `is_header`."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as workbook:
            sheets = {name: workbook.get_sheet_by_name(name, load_merged_cells=False) for name in workbook.sheet_names}
    except CalamineError as error:
        raise ValueError(f"it is not a workbook ({error}). If it is a ZIP archive, extract it") from None

    def iter_rows(name: str) -> Iterator[list[str]]:
        return ([_format_cell(cell) for cell in row] for row in sheets[name].iter_rows())

    names = [name for name, sheet in sheets.items() if sheet.height]
    matches = [name for name in names if any(map(is_header, islice(iter_rows(name), MAX_TITLE_LINES)))] or names
    if sheet_name:
        matches = [name for name in names if name == sheet_name]
    if len(matches) != 1:
        raise ValueError(f"its sheets with data are {matches or names}. Select one with --sheet NAME")
    with output_path.open("w", encoding="utf-8", newline="") as target:
        csv.writer(target, delimiter="\t").writerows(iter_rows(matches[0]))
    return output_path


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        # A spreadsheet stores 15 significant digits. A longer integer keeps its exponent, and is refused as an id.
        return f"{cell:.15g}"
    return str(cell).upper() if isinstance(cell, bool) else str(cell)

"""Writes batch recommendations as Parquet, CSV or JSON Lines. The file appears whole or not at all."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from nextpick.errors import NextpickError, UsageError

RECOMMENDATION_SCHEMA = pl.Schema({"user_id": pl.String(), "items": pl.List(pl.String), "scores": pl.List(pl.Float64)})
OUTPUT_SUFFIXES = ".parquet", ".csv", ".jsonl", ".ndjson"
_FORMULA_PREFIX = r"^(\s*[=+\-@]|[\t\r])"


def check_output_path(path: Path) -> None:
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise UsageError(f"The output {path} must end with one of {', '.join(OUTPUT_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise UsageError(f"The directory of the output {path} does not exist.")


@contextmanager
def open_recommendation_file(path: Path) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that appends rows in RECOMMENDATION_SCHEMA. They replace `path` if the block succeeds."""
    check_output_path(path)
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as directory:
            part_paths: list[Path] = []

            def append_rows(rows: pl.DataFrame) -> None:
                part_paths.append(Path(directory, f"{len(part_paths)}.parquet"))
                rows.write_parquet(part_paths[-1], compression="lz4")

            append_rows(pl.DataFrame(schema=RECOMMENDATION_SCHEMA))
            yield append_rows
            rows = pl.scan_parquet(part_paths, glob=False, hive_partitioning=False)
            _write_rows(rows, complete_path := Path(directory, f"complete{path.suffix.lower()}"))
            complete_path.replace(path)
    except OSError as error:
        raise NextpickError(f"Cannot write {path}: {error}") from None


def _write_rows(rows: pl.LazyFrame, path: Path) -> None:
    if path.suffix == ".parquet":
        rows.sink_parquet(path)
    elif path.suffix == ".csv":
        # A spreadsheet evaluates a cell that starts like a formula, unless an apostrophe precedes it.
        user_id = pl.col("user_id").str.replace(_FORMULA_PREFIX, "'${1}")
        rows.select(user_id, *map(_encode_list, ["items", "scores"])).sink_csv(path)
    else:
        rows.sink_ndjson(path)


def _encode_list(column: str) -> pl.Expr:
    """Return the lists in `column` as JSON arrays."""
    return pl.struct(column).struct.json_encode().str.strip_prefix(f'{{"{column}":').str.strip_suffix("}")

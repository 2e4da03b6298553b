"""Resolves a file, a directory or a glob pattern to its part files."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote

from nextpick.errors import NextpickError

# The lines of part `index` are numbered from `index * PART_LINE_STRIDE + 1`, so one integer locates a row.
PART_LINE_STRIDE = 10**10
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


def list_parts(path: Path) -> list[Path]:
    """Return the files of `path` in natural order. Empty files, and names such as _SUCCESS or .crc, are not parts."""
    if path.exists() and not path.is_dir():
        return [path]
    root = _find_root_directory(path)
    if (root / "_delta_log").exists():
        raise NextpickError(f"{root} is a Delta table, whose files include deleted rows. Export it as Parquet.")
    matches = [path] if path == root else root.glob(str(path.relative_to(root)))
    parts = {part for match in matches for part in (match.rglob("*") if match.is_dir() else [match])}
    parts = {part for part in parts if part.is_file() and part.stat().st_size and not _is_hidden(part, root)}
    if not parts:
        raise NextpickError(f"{path} holds no data files." if path.is_dir() else f"{path} does not exist.")
    return sorted(parts, key=lambda part: re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(part)))


def parse_partition_values(path: Path, part: Path) -> dict[str, str | None]:
    """Return the columns that the directories of `part` hold in their names, as in `event_type=purchase/`."""
    if part == path:
        return {}
    pairs = (name.split("=", 1) for name in part.parent.parts if "=" in name)
    return {name: None if value == _HIVE_NULL else unquote(value) for name, value in pairs}


def describe_line(path: Path, line_number: int) -> str:
    """Return `line 3` or, if `path` is a directory or a pattern, `line 3 of part-1.csv`."""
    part_index, line_number = divmod(line_number, PART_LINE_STRIDE)
    if (part := list_parts(path)[part_index]) == path:
        return f"line {line_number}"
    return f"line {line_number} of {part.relative_to(_find_root_directory(path))}"


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of a file. That of several parts covers their contents and their partition values."""
    checksums = []
    for part in list_parts(path):
        with part.open("rb") as content:
            checksums.append(hashlib.file_digest(content, "sha256").hexdigest())
        checksums += [f"{name}={value}" for name, value in parse_partition_values(path, part).items()]
    return checksums[0] if len(checksums) == 1 else hashlib.sha256("\n".join(checksums).encode()).hexdigest()


def _find_root_directory(path: Path) -> Path:
    return next(directory for directory in (path, *path.parents) if directory.is_dir())


def _is_hidden(part: Path, root: Path) -> bool:
    return any(name.startswith((".", "_", "~$")) and "=" not in name for name in part.relative_to(root).parts)

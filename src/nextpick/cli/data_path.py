"""The parameter type of a data file."""

from pathlib import Path
from typing import Any

import click

from nextpick.data.file_parts import list_parts
from nextpick.errors import NextpickError


class DataPath(click.Path):
    """A file, a directory of part files, or a glob pattern that matches some."""

    def __init__(self) -> None:
        super().__init__(path_type=Path)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        path: Any = super().convert(value, param, ctx)
        try:
            list_parts(path)
        except (NextpickError, OSError) as error:
            self.fail(str(error), param, ctx)
        return path

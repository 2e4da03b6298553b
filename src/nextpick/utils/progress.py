"""Terminal output. Progress goes to standard error, so that standard output holds only results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from nextpick.utils.logging import log_to_current_stderr

# Receives a description of the current step and its completed fraction, from 0 to 1.
ProgressCallback = Callable[[str, float], None]


@contextmanager
def show_progress_bar() -> Iterator[ProgressCallback]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    with (
        Progress(
            *columns,
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=4,
            disable=not console.is_terminal,
        ) as progress,
        log_to_current_stderr(),
    ):
        task_id = progress.add_task("", total=1)
        yield lambda step, fraction: progress.update(task_id, description=step, completed=min(fraction, 0.999))


def print_table(rows: Sequence[Mapping[str, object]]) -> None:
    """Print `rows`, whose keys are the column names. Only the last column wraps, so that ids can be copied whole."""
    from rich.console import Console
    from rich.table import Column, Table

    *leading_columns, last_column = rows[0]
    table = Table(*(Column(name, no_wrap=True) for name in leading_columns), last_column, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{v:.4f}" if isinstance(v, float) and "seconds" not in k else str(v) for k, v in row.items()))
    Console(markup=False, emoji=False, width=None if Console().is_terminal else 1000).print(table)

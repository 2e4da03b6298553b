"""The demo's output: a live panel on a terminal, and plain lines anywhere else."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Column, Table
from rich.text import Text

from nextpick.demo.hit_rates import compute_hit_rates
from nextpick.demo.metrics import DemoMetrics
from nextpick.releases.rollouts import RolloutState
from nextpick.utils.progress import print_table

PRINT_INTERVAL_SECONDS = 3
COLUMN_RATIOS = {"session": 1, "clicked": 2, "recommendations": 6}


class Display:
    def __init__(self, title: str) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._title, self._last_print_time = title, time.monotonic()
        self._release_states: dict[str, str] = {}
        self._footer: Text | None = None

    def print_title(self) -> None:
        self._console.print(self._title, style="bold")

    @contextmanager
    def show_step(self, description: str) -> Iterator[None]:
        start_time = time.monotonic()
        with self._console.status(Text(description)):
            yield
        self._console.print(f"{description}: done in {time.monotonic() - start_time:.0f} s")

    def print_notice(self, text: str) -> None:
        self._console.print(f"* {text}", style="cyan")

    def print_dashboard_url(self, url: str) -> None:
        self._console.print(f"Dashboard: {url}", style="bold")
        self.print_notice("Open it and click a recommendation. The demo stays open for as long as you keep clicking.")
        self._footer = Text(f"Browse the shop at {url}")

    def refresh_panel(self, metrics: DemoMetrics, rollout: RolloutState) -> None:
        for release_id, status in rollout.releases.items():
            if self._release_states.get(release_id) != status.state and "replaced as" not in status.reason:
                self.print_notice(f"Release {release_id} is {status.state}: {status.reason}")
            self._release_states[release_id] = status.state
        rows = [
            _sanitize_cells(response.session_id or response.user_id or "", item_id, " | ".join(response.items[:3]))
            for item_id, response in metrics.latest_responses
        ]
        if self._console.is_terminal:
            columns = (Column(name, no_wrap=True, ratio=ratio) for name, ratio in COLUMN_RATIOS.items())
            table = Table(*columns, box=None, expand=True)
            for row in rows:
                table.add_row(*map(Text, row))
            self._live.start()
            content = Group(table, Text(f"\n{metrics.format_summary()}", "bold"))
            self._live.update(Panel(content, title=Text(self._title), subtitle=self._footer), refresh=True)
        elif rows and time.monotonic() - self._last_print_time > PRINT_INTERVAL_SECONDS:
            self._last_print_time = time.monotonic()
            self._console.print("{} clicked {} -> {}".format(*rows[-1]) + f"\n    {metrics.format_summary()}")

    def close_panel(self) -> None:
        self._live.stop()

    def print_summary(self, metrics: DemoMetrics) -> None:
        self.close_panel()
        self._console.print(f"\nSummary. {self._title}", style="bold")
        summary = metrics.format_summary(whole_run=True)
        self._console.print(f"{len(metrics.latencies):,} of {metrics.sent_count:,} events answered | {summary}\n")
        rows = []
        for (phase, release_id), totals in metrics.hit_rates.totals.items():
            rates = compute_hit_rates([totals])
            rows.append(
                {"traffic": phase, "release": release_id, "clicks": rates.case_count}
                | {"hit rate": f"{rates.published:.1%}", "without the ranker": f"{rates.release_alone:.1%}"}
                | {"popularity": f"{rates.popularity:.1%}"}
            )
        if rows:
            print_table(rows)

    def print_report(self, text: str) -> None:
        self._console.print("\nnextpick report", style="bold")
        self._console.print(text.rstrip())


def _sanitize_cells(*cells: str) -> list[str]:
    """Remove control characters, since the ids come from the user's file and could hold escape sequences."""
    return ["".join(filter(str.isprintable, cell)) for cell in cells]

"""Renders docs/benchmarks.md and docs/benchmarks.svg from the results files and report.md.jinja."""

import hashlib
import json
import math
import sys
from argparse import ArgumentParser
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import jinja2

from benchmarks import published
from benchmarks.result_files import REPOSITORY, RESULTS_DIRECTORY, Entry, read_entries

TEMPLATE_NAME = "report.md.jinja"
PAGE_NAME, PLOT_NAME = "benchmarks.md", "benchmarks.svg"
CONTENDER_LABELS = {
    "catalogue": "nextpick, with a catalogue",
    "exact-search": "nextpick, exact search",
    "librdkafka-keys": "nextpick, librdkafka's keys",
    "no-keys": "nextpick, no keys",
}
NEXTPICK_COLOUR, BASELINE_COLOUR = "#0b6bcb", "#9aa4af"

type Results = Mapping[str, Mapping[str, Entry]]  # by benchmark, then by entry name


class BarChart(NamedTuple):
    title: str
    values: dict[str, float]
    value_format: str


def read_results(directory: Path) -> Results:
    return {path.stem: read_entries(path) for path in sorted(directory.glob("*.json"))}


def format_number(value: float | list[float] | None, spec: str = ",.0f") -> str:
    """Format `value` with `spec`. A list is a range, and None is a value that was not recorded."""
    if isinstance(value, list):
        return " to ".join(format_number(each, spec) for each in value)
    return "" if value is None else format(value, spec)


def format_estimate(estimate: Mapping[str, float], sign: str = "") -> str:
    return f"{estimate['value']:{sign}.4f} ± {estimate['margin']:.4f}"


def describe_environments(entries: Mapping[str, Entry], names: Iterable[str]) -> str:
    """Say where and when the entries `names` were measured, naming the entries if their hosts or versions differ."""
    groups = defaultdict(dict)
    for name in (name for name in names if name in entries):
        environment = entries[name].environment
        versions = ", ".join(f"{package} {version}" for package, version in environment.versions.items())
        groups["; ".join(filter(None, [environment.hardware, versions, environment.conditions]))][name] = environment
    sentences = []
    for description, environments in groups.items():
        commits = ", ".join(dict.fromkeys(f"{each.commit} ({each.date})" for each in environments.values()))
        subject = "Measured" if len(groups) == 1 else f"{', '.join(f'`{name}`' for name in environments)}: measured"
        sentences.append(f"{subject} on {description}; commit {commits}.")
    return "\n".join(sentences)


def render_page(results: Results) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"number": format_number, "estimate": format_estimate, "ceil": math.ceil}
    values = {
        benchmark: {name: each.values for name, each in entries.items()} for benchmark, entries in results.items()
    }
    return environment.get_template(TEMPLATE_NAME).render(
        values,
        published=published,
        contender_labels=CONTENDER_LABELS,
        describe_environments=lambda benchmark, *names: describe_environments(
            results[benchmark], names or results[benchmark]
        ),
    )


def build_charts(results: Results) -> list[BarChart]:
    throughputs, latencies = (results["serving"][name].values["contenders"] for name in ("throughput", "latency"))
    rates = {CONTENDER_LABELS.get(name, name): each["events_per_cpu_second"] for name, each in throughputs.items()}
    milliseconds = {f"{name}, {p}": each[f"{p}_ms"] for p in ("p50", "p99") for name, each in latencies.items()}
    recalls, mrrs = {}, {}
    for dataset, references in published.NEXT_ITEM.items():
        measured = results["accuracy"][dataset].values
        for name, (recall, mrr) in ({"nextpick": (measured["recall"], measured["mrr"])} | references).items():
            recalls[f"{dataset}, {name}"], mrrs[f"{dataset}, {name}"] = recall, mrr
    return [
        BarChart("Events per CPU second, Kafka to Kafka", rates, "{:,.0f}"),
        BarChart("Latency, in milliseconds", milliseconds, "{:.1f}"),
        BarChart("Recall@20", recalls, "{:.3f}"),
        BarChart("MRR@20", mrrs, "{:.3f}"),
    ]


def compute_checksum(charts: list[BarChart]) -> str:
    """The plot stores this in its metadata, because its bytes also depend on the version of Matplotlib."""
    return hashlib.sha256(json.dumps(charts).encode()).hexdigest()


def draw_charts(charts: list[BarChart], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((12, 7), layout="constrained")
    for axes, (title, values, value_format) in zip(figure.subplots(2, 2).flat, charts, strict=True):
        colours = [NEXTPICK_COLOUR if "nextpick" in label else BASELINE_COLOUR for label in values]
        axes.bar_label(axes.barh(list(values), list(values.values()), color=colours), fmt=value_format, padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(values.values())))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "nextpick"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Identifier": compute_checksum(charts)})


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY, help="directory of the JSON results")
    parser.add_argument("--output", type=Path, default=REPOSITORY / "docs", help="directory of the page and the plot")
    parser.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if either file is stale")
    arguments = parser.parse_args()
    page_path, plot_path = arguments.output / PAGE_NAME, arguments.output / PLOT_NAME
    page, charts = render_page(results := read_results(arguments.results)), build_charts(results)
    if not arguments.check:
        page_path.write_text(page, "utf-8")
        draw_charts(charts, plot_path)
    elif page_path.read_text("utf-8") != page or compute_checksum(charts) not in plot_path.read_text("utf-8"):
        sys.exit(
            f"{page_path} or its plot is stale. Make any edit in benchmarks/{TEMPLATE_NAME}, and then run "
            "`python -m benchmarks.report`."
        )


if __name__ == "__main__":
    main()

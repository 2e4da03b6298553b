"""The command-line options that the benchmarks share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Collection
from pathlib import Path

from benchmarks.datasets import Dataset
from benchmarks.result_files import RESULTS_DIRECTORY, ResultWriter

DEFAULT_DATASET = "diginetica"


def create_parser(description: str | None, sections: Collection[str] = (), needs_data: bool = True) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    if needs_data:
        parser.add_argument("--data", type=Path, required=True, help="directory of NAME/train.csv.gz and test.csv.gz")
        parser.add_argument("--log", default=DEFAULT_DATASET, help="the NAME of the dataset to use")
        parser.add_argument("--keep", type=Path, default=Path("build/benchmarks"), help="cache of trained stores")
    if sections:
        parser.add_argument("--only", nargs="+", choices=sections, default=list(sections), help="the sections to run")
    parser.add_argument(
        "--results",
        type=Path,
        help="directory of the JSON results; by default benchmarks/results, for a run with the documented method",
    )
    return parser


def get_dataset(arguments: Namespace) -> Dataset:
    return Dataset(arguments.data.absolute(), arguments.log, arguments.keep.absolute())


def create_result_writer(benchmark: str, arguments: Namespace, has_documented_method: bool = True) -> ResultWriter:
    """Without `--results`, a run that departs from the method in docs/benchmarks.md only prints its results."""
    has_documented_method &= getattr(arguments, "log", DEFAULT_DATASET) == DEFAULT_DATASET
    return ResultWriter(benchmark, arguments.results or (RESULTS_DIRECTORY if has_documented_method else None))

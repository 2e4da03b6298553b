"""The accuracy of `bought_together` and its baselines on online-retail, through `nextpick evaluate --task basket`."""

import json
from pathlib import Path

from benchmarks.datasets import measure_command
from benchmarks.options import create_parser, create_result_writer

DATASET = "online-retail"
METRICS = "recall@20", "recall@20_ci95", "mrr@20", "mrr@20_ci95", "cases"


def main() -> None:
    parser = create_parser(__doc__, needs_data=False)
    parser.add_argument("--data", type=Path, required=True, help=f"directory of {DATASET}/train.csv.gz and test.csv.gz")
    arguments = parser.parse_args()
    writer, directory = create_result_writer("baskets", arguments), arguments.data / DATASET
    files = "--events", directory / "train.csv.gz", "--test", directory / "test.csv.gz"
    leaderboard = json.loads(
        measure_command("evaluate", *files, "--task", "basket", "--device", "cpu", "--json").output
    )
    models = {name: {metric: row[metric] for metric in METRICS} for name, row in leaderboard.items()}
    writer.write_entry(DATASET, models)


if __name__ == "__main__":
    main()

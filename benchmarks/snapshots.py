"""The time and peak memory of `send --to items --snapshot`, onto an empty topic and onto a full one."""

import csv
import os
import subprocess
import time
from argparse import ArgumentParser
from pathlib import Path

from benchmarks.datasets import create_temporary_directory
from nextpick.utils.processes import NEXTPICK_COMMAND
from tests.support.deployment import Deployment, run_kafka_broker

DESCRIPTION = "A light and durable shoe for trails, with a waterproof upper and a sole that grips on wet rock."


def write_catalogue(path: Path, item_indices: range, base_price: int) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["item_id", "title", "text", "price", "available", "brand", "categories"])
        for index in item_indices:
            item_id, price = f"sku-{index * 2654435761 % 2**32}", f"{base_price + index % 500}.90"  # in no order
            attributes = index % 20 > 0, f"brand {index % 900}", f"shoes|group {index % 70}"
            writer.writerow([item_id, f"Trail shoe {index}", DESCRIPTION, price, *attributes])


def measure_snapshot(deployment: Deployment, path: Path) -> str:
    command, start_time = [*NEXTPICK_COMMAND, "send", str(path), "--to=items", "--snapshot"], time.perf_counter()
    with subprocess.Popen(command, **deployment.process_options) as process:
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return (
        f"{time.perf_counter() - start_time:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, "
        f"{usage.ru_maxrss / 1024:.0f} MiB at the peak"
    )


def run_benchmark(deployment: Deployment, item_count: int) -> None:
    deployment.run_command("topics")
    path, removed_count = deployment.directory / "items.csv", item_count // 20
    for label, item_indices, base_price in [
        ("Empty topic", range(item_count), 10),
        ("Full topic, no changes", range(item_count), 10),
        (
            "Full topic, every price changed and 5% of the items replaced",
            range(removed_count, removed_count + item_count),
            11,
        ),
    ]:
        write_catalogue(path, item_indices, base_price)
        print(f"{label}: {measure_snapshot(deployment, path)}", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=1_000_000, help="the number of items")
    item_count = parser.parse_args().items
    with (
        create_temporary_directory() as directory,
        run_kafka_broker(directory) as brokers,
        Deployment(brokers, directory) as deployment,
    ):
        run_benchmark(deployment, item_count)


if __name__ == "__main__":
    main()

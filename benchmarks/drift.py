"""The demo's shop after its preferences shift, with no trainer: the hit rate of the lists that a worker publishes."""

from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.datasets import Dataset, create_temporary_directory
from benchmarks.online import StreamBenchmark
from benchmarks.options import create_parser, create_result_writer
from benchmarks.stream_replay import K
from nextpick.config.settings import Settings
from tests.support.deployment import run_kafka_broker
from tests.support.preference_shift import WINDOW_SIZE, HitRates, ShiftScorer, generate_shift_logs

SEEDS = [0, 1, 2]
RECOVERY_FRACTION = 0.8  # of the hit rate before the shift
RECOVERY_WINDOW_COUNT = 2  # consecutive windows are averaged, so that the noise of one does not count as recovery


def measure_seed(brokers: str, directory: Path, seed: int) -> dict[str, Any]:
    dataset = Dataset(directory, f"shop-{seed}", directory)
    dataset.get_path("train").parent.mkdir()
    for part, events in zip(("train", "test"), generate_shift_logs(seed), strict=True):
        events.write_csv(dataset.get_path(part), compression="gzip")
    stream = StreamBenchmark(brokers, directory, dataset, Settings().exclude, hour_count=1)
    scorer = ShiftScorer(stream.log.sessions, stream.log.cases)
    lists = {
        "ranker": stream.undisturbed_lists,
        "release_alone": stream.replay_log(has_ranker=False),
        "popularity": scorer.predict_with_popularity(K),
    }
    rates = {name: scorer.compute_hit_rates(each) for name, each in lists.items()}
    return {name: each._asdict() for name, each in rates.items()} | {
        "window_size": WINDOW_SIZE,
        "recovery_event_count": count_recovery_events(rates["ranker"]),
        "min_lead": np.subtract(rates["ranker"].after_shift, rates["popularity"].after_shift).min(),
    }


def count_recovery_events(rates: HitRates) -> int | None:
    """Return the events from the shift to the end of the first windows that reach RECOVERY_FRACTION, if any do."""
    for end in range(RECOVERY_WINDOW_COUNT, len(rates.after_shift) + 1):
        if np.mean(rates.after_shift[end - RECOVERY_WINDOW_COUNT : end]) >= RECOVERY_FRACTION * rates.before_shift:
            return end * WINDOW_SIZE
    return None


def main() -> None:
    parser = create_parser(__doc__, needs_data=False)
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS, help="the seeds of the simulated shop")
    arguments = parser.parse_args()
    results = create_result_writer("drift", arguments, arguments.seeds == SEEDS)
    with create_temporary_directory() as directory, run_kafka_broker(directory) as brokers:
        for seed in arguments.seeds:
            results.write_entry(str(seed), measure_seed(brokers, directory, seed))


if __name__ == "__main__":
    main()

"""The error rates of the report's statistics, on simulated experiments."""

from statistics import median

from benchmarks.options import create_parser, create_result_writer
from nextpick.experiments.comparison import METRICS
from tests.support.experiment_simulation import SCENARIOS, simulate_equal_variants, simulate_lift

RUN_COUNT = 1000


def main() -> None:
    parser = create_parser(__doc__, needs_data=False)
    parser.add_argument("--runs", type=int, default=RUN_COUNT)
    arguments = parser.parse_args()
    results, seeds = create_result_writer("experiments", arguments, arguments.runs == RUN_COUNT), range(arguments.runs)
    for name, scenario in SCENARIOS.items():
        outcomes = [simulate_equal_variants(scenario, seed) for seed in seeds]
        values = {
            "run_count": arguments.runs,
            "false_difference_count": sum(outcome.has_difference for outcome in outcomes),
            "false_mismatch_count": sum(outcome.has_mismatch for outcome in outcomes),
        }
        for metric in METRICS:
            is_found, unit_counts = zip(*(simulate_lift(scenario, metric, seed) for seed in seeds), strict=True)
            values[metric] = {"found_count": sum(is_found), "median_unit_count": int(median(unit_counts))}
        results.write_entry(name, values)


if __name__ == "__main__":
    main()

"""The error rates of the canary's sequential test, on simulated sessions."""

from statistics import median

from benchmarks.options import create_parser, create_result_writer
from tests.support.canary_simulation import CanaryOutcome, simulate_canary

RUN_COUNT = 1000
MAX_CASE_COUNTS = {0.5: 3000, 0.3: 6000}  # by the control's hit rate
NO_DEADLINE_CASE_COUNT = 10_000
DEGRADATION = -0.2


def simulate_runs(run_count: int, *parameters: float) -> list[CanaryOutcome]:
    return [simulate_canary(*parameters, seed) for seed in range(run_count)]


def main() -> None:
    parser = create_parser(__doc__, needs_data=False)
    parser.add_argument("--runs", type=int, default=RUN_COUNT)
    arguments = parser.parse_args()
    results = create_result_writer("canaries", arguments, arguments.runs == RUN_COUNT)
    for hit_rate, max_case_count in MAX_CASE_COUNTS.items():
        equal = simulate_runs(arguments.runs, hit_rate, 0, max_case_count, True)
        no_deadline = simulate_runs(arguments.runs, hit_rate, 0, NO_DEADLINE_CASE_COUNT, False)
        worse = simulate_runs(arguments.runs, hit_rate, DEGRADATION, max_case_count, True)
        values = {
            "hit_rate": hit_rate,
            "max_case_count": max_case_count,
            "equal_rollback_count": sum(outcome.rolled_back for outcome in equal),
            "no_deadline_rollback_count": sum(outcome.rolled_back for outcome in no_deadline),
            "worse_rollback_count": sum(outcome.rolled_back for outcome in worse),
            "median_case_count": int(median(outcome.case_count for outcome in worse)),
        }
        results.write_entry(f"hit rate {hit_rate}", values)


if __name__ == "__main__":
    main()

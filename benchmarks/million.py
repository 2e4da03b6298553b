"""A catalogue of a million items: training on ten million events, and serving that release."""

from benchmarks.accuracy import compare_with_exact_search
from benchmarks.contenders import Contender
from benchmarks.datasets import (
    SETTINGS,
    create_temporary_directory,
    ensure_million_item_dataset,
    ensure_repeated_dataset,
    load_live_release,
    read_vocabulary,
)
from benchmarks.memory import get_peak_megabytes
from benchmarks.options import create_parser, create_result_writer, get_dataset
from benchmarks.throughput import measure_throughputs, start_backlog_run
from nextpick.data.sequences import sessionize
from nextpick.evaluation.cases import build_next_item_cases
from tests.support.deployment import Deployment, run_kafka_broker

SEARCH_EVENT_COUNT = 5000


def main() -> None:
    arguments = create_parser(__doc__, ["train", "search", "serve", "repeated"]).parse_args()
    source, results = get_dataset(arguments), create_result_writer("million", arguments)
    if "repeated" in arguments.only:
        result, environment = ensure_repeated_dataset(source).read_training_record()
        values = {"source_peak_megabytes": source.read_training_record().result.peak_megabytes}
        results.write_entry("repeated", values | result.resource_usage, environment)
    if arguments.only == ["repeated"]:
        return
    store = (dataset := ensure_million_item_dataset(source)).ensure_trained_store()
    if "train" in arguments.only:
        record, release = dataset.read_training_record(), load_live_release(store)
        values = {
            "event_count": release.manifest.data.event_count,
            "item_count": len(read_vocabulary(release).items),
        }
        results.write_entry("train", values | record.result.resource_usage, record.environment)
    if "search" in arguments.only:
        events = dataset.read_events("test").head(SEARCH_EVENT_COUNT)
        cases = build_next_item_cases(sessionize(events, SETTINGS.session_timeout))
        comparison = compare_with_exact_search(load_live_release(store), cases)
        results.write_entry("search", {"case_count": len(cases)} | comparison)
    if "serve" in arguments.only:
        with (
            create_temporary_directory() as directory,
            run_kafka_broker(directory) as brokers,
            Deployment(brokers, directory, store) as deployment,
        ):
            [rate] = measure_throughputs(
                [run := start_backlog_run(deployment, Contender(), dataset.read_test_item_ids())]
            )
            values = {"events_per_cpu_second": round(rate), "peak_megabytes": get_peak_megabytes(run.service)}
            results.write_entry("serve", values)


if __name__ == "__main__":
    main()

"""The time and the peak memory of the report, on a generated history in which every list is in an experiment."""

import json
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from tempfile import TemporaryDirectory

import numpy as np
import polars as pl

from benchmarks.options import create_parser, create_result_writer
from nextpick.config.settings import Settings
from nextpick.data.event_files import EVENT_FRAME_SCHEMA
from nextpick.reporting.builder import build_report
from nextpick.storage.history import MAX_MERGED_PART_EVENTS, History
from nextpick.storage.impressions import ImpressionHistory
from nextpick.storage.object_store import ObjectStore

IMPRESSION_COUNT = 10_000_000
START_TIME, INTERVAL_SECONDS = 1.7e9, 0.25
IMPRESSIONS_PER_SESSION, SESSIONS_PER_USER = 4, 2  # Every second user is anonymous.
ITEM_COUNT, LIST_LENGTH = 50_000, 20
# For each event type: the fraction of impressions that it follows, and its delay in seconds.
EVENT_RATES = {"view": (1, 0), "click": (0.12, 5), "cart": (0.04, 60), "purchase": (0.02, 300), "refund": (0.001, 9000)}


def format_id(number: pl.Expr) -> pl.Expr:
    """Return an id of about 39 characters that, like a UUID, compresses poorly."""
    return pl.format("{}{}", number.hash(1), number.hash(2))


def generate_impressions(indices: range, rng: np.random.Generator) -> pl.DataFrame:
    index = pl.col("index")
    session = index // IMPRESSIONS_PER_SESSION
    user = session // SESSIONS_PER_USER
    has_user = user % 2 == 0
    item_ids = pl.Series([f"SKU-{number}" for number in range(ITEM_COUNT)])
    items = item_ids.gather(rng.integers(ITEM_COUNT, size=len(indices) * LIST_LENGTH)).reshape((-1, LIST_LENGTH))
    return pl.DataFrame(
        {"index": indices, "items": items.arr.to_list(), "draw": rng.random(len(indices))}
    ).with_columns(
        recommendation_id=format_id(index),
        placement=pl.format("placement {}", index.hash() % 5),
        session_id=format_id(session),
        user_id=pl.when(has_user).then(format_id(user)),
        timestamp=START_TIME + index * INTERVAL_SECONDS,
        arrived=START_TIME + index * INTERVAL_SECONDS,
        experiment=pl.lit("home_test"),
        variant=pl.when(user.hash() % 2 == 0).then(pl.lit("control")).otherwise(pl.lit("treatment")),
        unit=pl.when(has_user).then(pl.lit("user")).otherwise(pl.lit("session")),
        split=pl.lit(json.dumps({"control": 50, "treatment": 50})),
        definition_id=pl.lit("first"),
        applied_time=START_TIME,
        partition=pl.lit("topic@0:0"),
        offset=index,
    )


def generate_events(impressions: pl.DataFrame) -> pl.DataFrame:
    frames = [pl.DataFrame(schema=EVENT_FRAME_SCHEMA)]
    for event_type, (rate, delay_seconds) in EVENT_RATES.items():
        is_order_line = event_type in ("purchase", "refund")
        events = impressions.filter(pl.col("draw") < rate).select(
            "session_id",
            "user_id",
            pl.col("timestamp", "arrived") + delay_seconds,
            item_id=pl.col("items").list.first(),
            event_type=pl.lit(event_type),
            event_id=format_id(pl.col("recommendation_id") + event_type),
            recommendation_id=pl.when(event_type == "click").then("recommendation_id"),
            order_id=pl.when(is_order_line).then("session_id"),
            value=pl.when(is_order_line).then(pl.col("index") % 100 + 1.0),
        )
        frames.append(events)
    return pl.concat(frames, how="diagonal")


def write_history(directory: str, impression_count: int) -> int:
    """Return the number of events."""
    store, rng, event_count = ObjectStore(directory), np.random.default_rng(0), 0
    impression_history, event_history = ImpressionHistory(store), History(store)
    for start in range(0, impression_count, MAX_MERGED_PART_EVENTS):
        impressions = generate_impressions(range(start, min(start + MAX_MERGED_PART_EVENTS, impression_count)), rng)
        impression_history.commit_events(impressions)
        event_history.commit_events(events := generate_events(impressions))
        event_count += events.height
    return event_count


def measure_report(directory: str) -> dict[str, float]:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    report = build_report(ObjectStore(directory), Settings())
    return {
        "seconds": time.perf_counter() - start_time,
        "cpu_seconds": time.process_time() - start_cpu_time,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 // 10**6,
        "impression_count": sum(each.impression_count for each in report.placements.values()),
        "unit_count": sum(each.unit_count for each in report.experiments["home_test"].variants.values()),
    }


def main() -> None:
    parser = create_parser(__doc__, needs_data=False)
    parser.add_argument("--impressions", type=int, default=IMPRESSION_COUNT)
    arguments = parser.parse_args()
    results = create_result_writer("report_scale", arguments, arguments.impressions == IMPRESSION_COUNT)
    # Each step has its own process, so that the peak memory is that of the report alone.
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        event_count = executor.submit(write_history, directory, arguments.impressions).result()
        results.write_entry(
            "report", executor.submit(measure_report, directory).result() | {"event_count": event_count}
        )


if __name__ == "__main__":
    main()

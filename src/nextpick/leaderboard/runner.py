"""Trains each feed as `train` would, and scores it on the test events."""

import logging
import time
from collections.abc import Iterator, Mapping

from nextpick.config.feeds import Feed
from nextpick.errors import NextpickError
from nextpick.evaluation.evaluator import Evaluator
from nextpick.leaderboard.costs import measure_serving_costs, warm_up_exporter
from nextpick.leaderboard.results import Leaderboard, LeaderboardRow
from nextpick.leaderboard.tasks import BASELINES
from nextpick.training.candidate import build_release
from nextpick.training.job import InsufficientDataError, TrainingJob
from nextpick.utils.progress import ProgressCallback

log = logging.getLogger(__name__)


def run_leaderboard(evaluator: Evaluator, feeds: Mapping[str, Feed], on_progress: ProgressCallback) -> Leaderboard:
    """Train and score `feeds`. A feed that fails does not stop the others."""
    leaderboard = Leaderboard(evaluator.task, evaluator.cutoffs, len(evaluator.cases))
    warm_up_exporter()
    for name, feed in feeds.items():
        try:
            for row in _evaluate_feed(evaluator, name, feed, on_progress):
                leaderboard.add_row(row)
        except InsufficientDataError as error:
            leaderboard.skipped[name] = str(error)
            log.info("Left out %s: %s", name, error)
        except Exception as error:
            leaderboard.failed[name] = str(error)[:300] or type(error).__name__
            log.error("%s failed: %s", name, leaderboard.failed[name], exc_info=not isinstance(error, NextpickError))
    if (baseline := BASELINES.get(evaluator.task)) and baseline not in feeds:
        start_time = time.monotonic()
        metric_set = evaluator.score_baseline()
        costs = {"train_seconds": round(time.monotonic() - start_time, 3)}
        leaderboard.add_row(LeaderboardRow(baseline, metric_set, costs))
    return leaderboard


def _evaluate_feed(
    evaluator: Evaluator, name: str, feed: Feed, on_progress: ProgressCallback
) -> Iterator[LeaderboardRow]:
    start_time = time.monotonic()
    job = TrainingJob(name, feed, evaluator.side_features, evaluator.settings, on_progress)
    release = build_release(job, evaluator.split.train)
    costs = {"train_seconds": round(time.monotonic() - start_time, 1)}  # wall time, including validation and export
    on_progress(f"{name}: scoring", 0)
    loaded_release = evaluator.load_release(release)
    costs["release_mb"] = round(sum(map(len, release.files.values())) / 1e6, 2)
    if evaluator.task == "stream":
        if evaluator.settings.online_ranker:  # it has no serving costs, which are measured on the release alone
            yield LeaderboardRow(name, evaluator.score_stream(name, loaded_release, has_ranker=True), costs)
        row_name = f"{name} (release alone)"
        metric_set = evaluator.score_stream(name, loaded_release, has_ranker=False)
    else:
        row_name, metric_set = name, evaluator.score_release(loaded_release)
    serving_costs = measure_serving_costs(loaded_release, evaluator.cases.queries, evaluator.settings)
    yield LeaderboardRow(row_name, metric_set, costs | serving_costs)

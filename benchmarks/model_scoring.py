"""What the sections of `benchmarks.models` share: evaluators on the public datasets, and the format of results."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from benchmarks.datasets import SETTINGS, Dataset
from nextpick.config.settings import Settings
from nextpick.data.event_files import EventFile
from nextpick.data.metadata_files import read_side_features
from nextpick.evaluation.confidence_intervals import Estimate
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.metric_set import MetricSet
from nextpick.evaluation.splits import Task, TrainTestSplit, split_events
from nextpick.records.metadata import SideFeatures
from nextpick.training.candidate import build_release
from nextpick.training.job import TrainingJob

POSITIVE_FROM_4 = Settings(exclude="none", device="cpu", positive_from=4)

type Values = dict[str, Any]  # of one entry in the results


def load_split(
    dataset: Dataset, task: Task, settings: Settings = SETTINGS, suffix: str = ""
) -> tuple[TrainTestSplit, SideFeatures]:
    train, test = (dataset.read_events(part + suffix) for part in ("train", "test"))
    paths = map(dataset.get_path, ("items", "users", "links"))
    side_features = read_side_features(*(EventFile(path) if path.exists() else None for path in paths))
    return split_events(task, train, test, settings.session_timeout), side_features


def load_movielens(dataset: Dataset, task: Task) -> tuple[TrainTestSplit, SideFeatures]:
    return load_split(replace(dataset, name="ml-100k"), task)


def load_citeulike(dataset: Dataset, sample: str) -> tuple[TrainTestSplit, SideFeatures]:
    """Omit the categories: they are users' tags, which could leak the test interactions."""
    split, side_features = load_split(replace(dataset, name="citeulike-t"), "topn", suffix=f"_{sample}")
    for item in side_features.items.values():
        item.pop("categories", None)
    return split, side_features


def train_and_score(evaluator: Evaluator, model: str, side_features: SideFeatures | None = None) -> MetricSet:
    """`side_features` replaces the evaluator's for training."""
    print(f"Training {model}", file=sys.stderr, flush=True)
    settings, side_features = evaluator.settings, side_features or evaluator.side_features
    job = TrainingJob(model, settings.get_feed(model), side_features, settings, lambda *_: None)
    return evaluator.score_release(evaluator.load_release(build_release(job, evaluator.split.train)))


def score_without_side_features(evaluator: Evaluator, model: str) -> MetricSet:
    """Train with the item ids alone, bypassing the check of the data that `model` requires."""
    item_ids = SideFeatures({item_id: {"item_id": item_id} for item_id in evaluator.side_features.items})
    with patch("nextpick.training.candidate.find_missing_data", return_value=None):
        return train_and_score(evaluator, model, item_ids)


def serialize_estimate(estimate: Estimate) -> Values:
    return {"value": estimate.value, "margin": estimate.margin}


def serialize_ablation(model: str, dataset_label: str, metric: str, removed: str, pair: Sequence[Estimate]) -> Values:
    """`pair` is `metric` with and without what is `removed`. A positive gain is an improvement, for RMSE too."""
    full, ablated = pair
    gain = ablated - full if metric == "rmse" else full - ablated
    labels = {"model": model, "dataset": dataset_label, "metric": metric, "removed": removed}
    return labels | {"full": full.value, "ablated": ablated.value, "gain": serialize_estimate(gain)}

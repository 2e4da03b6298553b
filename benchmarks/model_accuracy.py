"""Each model on the public dataset that it is usually measured on."""

from dataclasses import replace
from unittest.mock import patch

import msgspec

from benchmarks.accuracy import build_test_cases, compare_models
from benchmarks.datasets import SETTINGS, Dataset
from benchmarks.model_scoring import (
    POSITIVE_FROM_4,
    Values,
    load_citeulike,
    load_movielens,
    score_without_side_features,
    serialize_ablation,
    serialize_estimate,
    train_and_score,
)
from nextpick.evaluation.evaluator import Evaluator
from nextpick.models.collaborative.irgan import Irgan

RATING_MODELS = "autorec", "autorec-user", "acf", "rbm", "rbm-conditional", "convmf"
TOPN_MODELS = "popular", "itemknn", "als", "cdae", "neumf", "irgan"
CITEULIKE_MODELS = "cdl", "ctr", "als", "popular"
RECALL_CUTOFFS = range(50, 300, 50)


def score_sequence_models(dataset: Dataset, name: str, models: tuple[str, ...]) -> Values:
    """Gains are over the first of `models`."""
    dataset = replace(dataset, name=name)
    accuracies = compare_models(dataset, build_test_cases(dataset), models)
    return {model: accuracy._asdict() for model, accuracy in accuracies.items() if model != "popular"}


def score_rating_models(dataset: Dataset) -> Values:
    evaluator = Evaluator("rating", *load_movielens(dataset, "rating"), SETTINGS, [])
    errors = {"bias": evaluator.score_baseline().metrics["rmse"]}
    errors |= {model: train_and_score(evaluator, model).metrics["rmse"] for model in RATING_MODELS}
    pair = errors["convmf"], score_without_side_features(evaluator, "convmf").metrics["rmse"]
    return {
        "rmse": {model: serialize_estimate(error) for model, error in errors.items()},
        "ablations": [serialize_ablation("convmf", "ml-100k", "rmse", "text", pair)],
    }


def score_topn_models(dataset: Dataset) -> Values:
    evaluator, metric = Evaluator("topn", *load_movielens(dataset, "topn"), POSITIVE_FROM_4, [5]), "precision@5"
    precisions = {model: train_and_score(evaluator, model).metrics[metric] for model in TOPN_MODELS}
    with patch.object(Irgan, "config", msgspec.structs.replace(Irgan.config, is_adversarial=False)):
        pair = precisions["irgan"], train_and_score(evaluator, "irgan").metrics[metric]
    return {
        metric: {model: serialize_estimate(precision) for model, precision in precisions.items()},
        "ablations": [serialize_ablation("irgan", "ml-100k", metric, "adversarial training", pair)],
    }


def score_citeulike_models(dataset: Dataset, sample: str) -> Values:
    evaluator = Evaluator("topn", *load_citeulike(dataset, sample), SETTINGS, [300, 500])
    scores = {model: train_and_score(evaluator, model) for model in CITEULIKE_MODELS}
    values = {}
    for model, metric_set in scores.items():
        values[model] = {metric: serialize_estimate(metric_set.metrics[metric]) for metric in ("recall@300", "map@500")}
        values[model]["recall_curve"] = [metric_set.recall_curve[cutoff - 1] for cutoff in RECALL_CUTOFFS]
        if model != "cdl":
            gain = scores["cdl"].metrics["recall@300"] - metric_set.metrics["recall@300"]
            values[model]["cdl_gain"] = serialize_estimate(gain)
    return values

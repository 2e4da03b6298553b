"""The gain from side features: each model against itself without them, on the cases that it is designed for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks.datasets import SETTINGS, Dataset
from benchmarks.model_scoring import (
    POSITIVE_FROM_4,
    Values,
    load_citeulike,
    load_movielens,
    load_split,
    score_without_side_features,
    serialize_ablation,
    serialize_estimate,
    train_and_score,
)
from nextpick.config.settings import Duration, Settings
from nextpick.evaluation.confidence_intervals import Estimate
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.splits import TrainTestSplit
from nextpick.records.metadata import SideFeatures

K = 20
NDCG = f"ndcg@{K}"
FOLD_COUNT = 5
MAX_SPARSE_EVENT_COUNT = 4
MAX_COLD_ITEM_USERS = 1000  # each case excludes every item that is not cold, which is slow


def score_cold_users(dataset: Dataset) -> Values:
    """Hold out each fold of users in turn, with all their positive items as targets."""
    split, side_features = load_movielens(dataset, "topn")
    events, fold_pairs = pl.concat(split, how="diagonal"), []
    for user_keys in _split_into_folds(events["user_key"], FOLD_COUNT):
        is_cold = pl.col("user_key").is_in(user_keys)
        fold = TrainTestSplit(split.train.filter(~is_cold), events.filter(is_cold))
        fold_pairs.append(_score_ablation(Evaluator("topn", fold, side_features, POSITIVE_FROM_4, [K]), "asdae"))
    pair = [_pool_folds(estimates) for estimates in zip(*fold_pairs, strict=True)]
    return {"ablations": [serialize_ablation("asdae", "ml-100k, cold users", NDCG, "side features", pair)]}


def score_cold_items(dataset: Dataset) -> Values:
    movielens = _create_cold_item_evaluator(*load_movielens(dataset, "topn"), POSITIVE_FROM_4, K)
    citeulike = _create_cold_item_evaluator(*load_citeulike(dataset, "p10"), SETTINGS, 300)
    pair = _score_ablation(movielens, "asdae")
    return {
        "ablations": [serialize_ablation("asdae", "ml-100k, cold items", NDCG, "side features", pair)],
        "content": {"ml-100k": _score_content_model(movielens), "citeulike-t p10": _score_content_model(citeulike)},
    }


def score_sparse_users(dataset: Dataset) -> Values:
    """Few users of the dataset are sparse, so a quarter of them keep only one to four random events."""
    split, side_features = load_split(replace(dataset, name="lastfm-2k"), "topn")
    user_keys = _split_into_folds(split.train["user_key"], 4)[0]
    counts = np.random.default_rng(0).integers(1, MAX_SPARSE_EVENT_COUNT + 1, len(user_keys)).tolist()
    max_count = pl.col("user_key").replace_strict(user_keys, counts, default=split.train.height)
    train = split.train.filter(pl.int_range(pl.len()).shuffle(0).rank().over("user_key") <= max_count)
    sparse = TrainTestSplit(train, split.test.filter(pl.col("user_key").is_in(user_keys)))
    pair = _score_ablation(Evaluator("topn", sparse, side_features, SETTINGS, [K]), "social")
    return {"ablations": [serialize_ablation("social", "lastfm-2k, users cut to 1-4 events", NDCG, "links", pair)]}


def score_spatiotemporal_inputs(dataset: Dataset) -> Values:
    settings = Settings(exclude="none", device="cpu", session_timeout=Duration.parse("52w"))
    split, side_features = load_split(dataset := replace(dataset, name="foursquare-nyc"), "next", settings)
    full = train_and_score(Evaluator("next", split, side_features, settings, [K]), "strnn").metrics
    untimed = TrainTestSplit(*(events.with_columns(timestamp=pl.lit(None, pl.Float64)) for events in split))
    ablated = score_without_side_features(Evaluator("next", untimed, SideFeatures(), settings, [K]), "strnn").metrics
    ablations = [
        serialize_ablation("strnn", dataset.name, metric, "time and distance", (full[metric], ablated[metric]))
        for metric in (f"recall@{K}", f"mrr@{K}")
    ]
    return {"ablations": ablations}


def _create_cold_item_evaluator(
    split: TrainTestSplit, side_features: SideFeatures, settings: Settings, cutoff: int
) -> Evaluator:
    """Hold out every event of one fold of the items, and rank only those items."""
    cold_item_ids = _split_into_folds(pl.Series(list(side_features.items)), FOLD_COUNT)[0]
    user_keys = _split_into_folds(split.train["user_key"], 1)[0][:MAX_COLD_ITEM_USERS]
    is_cold = pl.col("item_id").is_in(cold_item_ids)
    test = pl.concat(split, how="diagonal").filter(is_cold, pl.col("user_key").is_in(user_keys))
    evaluator = Evaluator("topn", TrainTestSplit(split.train.filter(~is_cold), test), side_features, settings, [cutoff])
    warm_item_ids = side_features.items.keys() - set(cold_item_ids)
    evaluator.cases = replace(evaluator.cases, excluded_item_ids=[warm_item_ids] * len(evaluator.cases))
    return evaluator


def _score_content_model(evaluator: Evaluator) -> Values:
    [cutoff] = evaluator.cutoffs
    cold_item_count = len(evaluator.side_features.items) - len(evaluator.cases.excluded_item_ids[0])
    recall = train_and_score(evaluator, "content").metrics[f"recall@{cutoff}"]
    return {"cutoff": cutoff, "recall": serialize_estimate(recall), "random_recall": cutoff / cold_item_count}


def _score_ablation(evaluator: Evaluator, model: str) -> tuple[Estimate, Estimate]:
    return train_and_score(evaluator, model).metrics[NDCG], score_without_side_features(evaluator, model).metrics[NDCG]


def _split_into_folds(ids: pl.Series, fold_count: int) -> list[list[str]]:
    shuffled = np.random.default_rng(0).permutation(ids.unique().sort().to_numpy()).tolist()
    return [shuffled[fold::fold_count] for fold in range(fold_count)]


def _pool_folds(folds: Sequence[Estimate]) -> Estimate:
    """Return the mean of `folds`, which have no user in common."""
    value = sum(fold.value for fold in folds) / len(folds)
    return Estimate(value, np.concatenate([fold.influences for fold in folds]) / len(folds))

"""Next-item accuracy on the public datasets, the gain from context, and the served search against exact search."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from benchmarks import published
from benchmarks.datasets import SETTINGS, Dataset, load_live_release, train_in_process
from benchmarks.model_scoring import load_split
from benchmarks.options import create_parser, get_dataset
from benchmarks.result_files import RESULTS_DIRECTORY, ResultWriter
from nextpick.evaluation.baselines import compute_trending_items
from nextpick.evaluation.cases import NextItemCases, build_next_item_cases
from nextpick.evaluation.confidence_intervals import estimate_mean
from nextpick.evaluation.evaluator import Evaluator
from nextpick.evaluation.predictions import encode_cases, rank_with_popularity, rank_with_release
from nextpick.evaluation.ranking_metrics import summarize_ranks
from nextpick.export.index_tuning import compute_overlap
from nextpick.releases.artifacts import Release
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.utils.progress import print_table

K, LEAVE_ONE_OUT_K = 20, 10
MIN_PREFIX = {"retailrocket": 2}  # as in the published split
DEFAULT_MODELS = "gru", "carnn", "lstm", "next"
DOCUMENTED_DATASETS = *published.NEXT_ITEM, *published.LEAVE_ONE_OUT
SHUFFLED_CONTEXTS = "carnn, contexts shuffled"


class Accuracy(NamedTuple):
    recall: float
    mrr: float
    mrr_gain: float  # over the first model
    mrr_gain_margin: float  # of its 95% confidence interval, clustered by session


def load_trained_release(dataset: Dataset, name: str) -> Release:
    """Return the release of a cached run of `--models all` if that has the feed `name`, or else train one."""
    if ((all_models_store := dataset.get_store_path("all")) / "feeds" / name / "log").exists():
        return load_live_release(all_models_store, name)
    return load_live_release(dataset.ensure_trained_store(name))


def build_test_cases(dataset: Dataset) -> NextItemCases:
    return build_next_item_cases(dataset.read_sessions("test"), MIN_PREFIX.get(dataset.name, 1))


def compare_models(dataset: Dataset, cases: NextItemCases, names: Sequence[str]) -> dict[str, Accuracy]:
    """Score the models `names`, the popularity baseline and, if the dataset has contexts, `carnn` on shuffled ones."""
    ranks = {name: rank_with_release(cases, load_trained_release(dataset, name), SETTINGS) for name in names}
    train = dataset.read_sessions("train")
    if train["context"].is_not_null().any():
        shuffled = pl.col("context").shuffle(0)
        shuffled_cases = build_next_item_cases(dataset.read_sessions("test").with_columns(shuffled))
        release = train_in_process(train.with_columns(shuffled), ["carnn"], SETTINGS)
        ranks[SHUFFLED_CONTEXTS] = rank_with_release(shuffled_cases, release, SETTINGS)
    ranks["popular"] = rank_with_popularity(cases, compute_trending_items(train), SETTINGS)
    reciprocal_ranks = {name: (each <= K) / each for name, each in ranks.items()}
    accuracies = {}
    for name, each in ranks.items():
        gain = estimate_mean(reciprocal_ranks[name] - reciprocal_ranks[names[0]], cases.cluster_indices)
        metrics = summarize_ranks(each)
        accuracies[name] = Accuracy(metrics[f"recall@{K}"], metrics[f"mrr@{K}"], gain.value, gain.margin)
    return accuracies


def compare_with_exact_search(release: Release, cases: NextItemCases) -> dict[str, Any]:
    """Return the release's search method, the fraction of the exact top K that it finds, and the change in recall."""
    exact = deepcopy(release)
    exact.manifest.components[0].search_plans = {}
    served_recall, exact_recall = ((rank_with_release(cases, each, SETTINGS) <= K).mean() for each in (release, exact))
    loaded = LoadedRelease(release, SETTINGS)
    plans = loaded.ensemble.components[0].retriever.plans
    return {
        "search_method": [*plans.indexes, plans.brute_force][0].method,
        "overlap": compute_overlap(_rank_items(loaded, cases), _rank_items(LoadedRelease(exact, SETTINGS), cases)),
        "recall_change": served_recall - exact_recall,
    }


def score_leave_one_out(dataset: Dataset) -> dict[str, dict[str, float]]:
    """Score the default feed and the counting baseline as `evaluate --task last` does."""
    evaluator = Evaluator("last", *load_split(dataset, "last"), SETTINGS, [LEAVE_ONE_OUT_K])
    release = evaluator.load_release(load_trained_release(dataset, "next"))
    metric_sets = {"next": evaluator.score_release(release), "counting": evaluator.score_baseline()}
    return {
        name: {metric: each.metrics[f"{metric}@{LEAVE_ONE_OUT_K}"].value for metric in ("recall", "ndcg")}
        for name, each in metric_sets.items()
    }


def _rank_items(release: LoadedRelease, cases: NextItemCases) -> np.ndarray:
    """Return the top K item indices of each case in which `release` knows an item."""
    batches = encode_cases(release, cases.queries, SETTINGS)
    lists = np.concatenate([release.ensemble.rank_items(batch.encoded, K).item_indices for batch in batches])
    return lists[lists[:, 0] > 0]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--only", nargs="+", default=DEFAULT_MODELS, help="models or feeds; the first is the reference")
    dataset = get_dataset(arguments := parser.parse_args())
    default_directory = RESULTS_DIRECTORY if dataset.name in DOCUMENTED_DATASETS else None
    results = ResultWriter("accuracy", arguments.results or default_directory)
    if dataset.name in published.LEAVE_ONE_OUT:
        results.write_entry(dataset.name, score_leave_one_out(dataset))
        return
    accuracies = compare_models(dataset, cases := build_test_cases(dataset), arguments.only)
    print_table([{f"{dataset.name}, {len(cases)} cases": name} | each._asdict() for name, each in accuracies.items()])
    if accuracy := accuracies.get("next"):
        search = compare_with_exact_search(load_trained_release(dataset, "next"), cases)
        results.write_entry(dataset.name, {"recall": accuracy.recall, "mrr": accuracy.mrr} | search)


if __name__ == "__main__":
    main()

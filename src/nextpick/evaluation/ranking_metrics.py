"""The metrics of ranked lists."""

from collections.abc import Sequence
from math import ceil, nan

import numpy as np

from nextpick.evaluation.cases import RankingCases
from nextpick.evaluation.confidence_intervals import Doubles, Estimate, estimate_mean
from nextpick.evaluation.item_statistics import ItemStatistics
from nextpick.evaluation.metric_set import MetricSet, compute_roc_curve
from nextpick.evaluation.predictions import CASE_BATCH_SIZE, find_target_ranks
from nextpick.utils.arrays import Ints, split_into_chunks
from nextpick.utils.ranking import compute_ndcg

DIVERSITY_SAMPLE_SIZE = 1000  # evenly spaced lists; each costs in proportion to the users of its items


def summarize_ranks(ranks: Ints, cutoffs: Sequence[int] = (20,)) -> dict[str, float]:
    """Return the rounded recall and MRR at each of `cutoffs`, for cases that have one target each."""
    metrics: dict[str, float] = {}
    for k in cutoffs:
        metrics[f"recall@{k}"] = round(float((ranks <= k).mean()), 5)
        metrics[f"mrr@{k}"] = round(float(((ranks <= k) / ranks).mean()), 5)
    return metrics | {"cases": len(ranks)}


def compute_ranking_metrics(
    cases: RankingCases, lists: Ints, target_aucs: Doubles, statistics: ItemStatistics, cutoffs: Sequence[int]
) -> MetricSet:
    """Score `lists` [cases, max(cutoffs)] of indices into `cases.item_table`."""
    ranks, clusters = find_target_ranks(cases, lists), cases.cluster_indices
    utilities = statistics.prices[cases.target_items] if np.isnan(cases.target_values).all() else cases.target_values
    sample = slice(None, None, ceil(len(cases) / DIVERSITY_SAMPLE_SIZE))
    metrics: dict[str, Estimate] = {}
    for k in cutoffs:
        at_k = {name: estimate_mean(values, clusters) for name, values in _compute_accuracy(cases, ranks, k).items()}
        at_k["f1"] = at_k["precision"].compute_harmonic_mean(at_k["recall"])
        listed_item_count = int(np.count_nonzero(np.bincount(lists[:, :k].ravel())[1:]))
        at_k["coverage"] = Estimate(listed_item_count / cases.item_table.catalogue_size)
        at_k["novelty"] = estimate_mean(statistics.compute_novelty(lists[:, :k]), clusters)
        at_k["diversity"] = estimate_mean(statistics.compute_diversity(lists[sample, :k]), clusters[sample])
        at_k["utility"] = estimate_mean(np.where(ranks <= k, utilities, nan), clusters[cases.target_cases])
        metrics |= {f"{name}@{k}": estimate for name, estimate in at_k.items()}
    weights, length = 1 / cases.target_counts[cases.target_cases], lists.shape[1]
    metrics["auc"] = estimate_mean(np.bincount(cases.target_cases, target_aucs * weights), clusters)
    recall_curve = np.bincount(ranks.clip(max=length + 1), weights, length + 2)[1:-1].cumsum() / len(cases)
    return MetricSet(metrics, compute_roc_curve(target_aucs, weights), recall_curve)


def _compute_accuracy(cases: RankingCases, ranks: Ints, k: int) -> dict[str, Doubles]:
    """Return each case's value of each accuracy metric at `k`."""
    is_hit, target_counts = np.zeros((len(cases), k), np.bool_), cases.target_counts
    is_hit[cases.target_cases[ranks <= k], ranks[ranks <= k] - 1] = True
    hit_cases, hit_columns = is_hit.nonzero()
    cumulative_hits = 1 + np.arange(len(hit_cases)) - hit_cases.searchsorted(hit_cases)  # up to each hit, inclusive
    hit_counts, chunks = is_hit.sum(axis=1, dtype=float), split_into_chunks(len(cases), CASE_BATCH_SIZE)
    return {
        "recall": hit_counts / target_counts,
        "precision": hit_counts / k,
        "hit_ratio": hit_counts.clip(max=1),
        "mrr": is_hit.any(axis=1) / (1 + is_hit.argmax(axis=1)),
        "map": np.bincount(hit_cases, cumulative_hits / (1 + hit_columns), len(cases)) / target_counts,
        "ndcg": np.concatenate([compute_ndcg(is_hit[chunk], target_counts[chunk]) for chunk in chunks]),
    }

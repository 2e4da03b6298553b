"""What each column of the leaderboard's report means."""

from collections.abc import Iterable

from nextpick.evaluation.splits import Task

_RANKING_DEFINITIONS = {
    "recall@k": "The fraction of a case's target items that are in the first k of its list.",
    "precision@k": "The fraction of the first k items that are targets.",
    "f1@k": "The harmonic mean of precision@k and recall@k.",
    "hit_ratio@k": "The fraction of cases with at least one target in the first k.",
    "mrr@k": "Mean reciprocal rank: 1 / the rank of the first target, or 0 if none is in the first k.",
    "map@k": "Mean average precision: the sum of the precision at each target's rank, divided by the target count.",
    "ndcg@k": "Normalised discounted cumulative gain: the sum of 1 / log2(1 + rank) over the targets in the first k, "
    "divided by that of the ideal list.",
    "coverage@k": "The fraction of the catalogue that appears in any list.",
    "novelty@k": "-log2 of the fraction of training users who interacted with a listed item. Higher is less popular.",
    "diversity@k": "1 minus the cosine similarity between two listed items' sets of training users.",
    "utility@k": "The mean rating of the targets that were listed or, with no ratings, their mean price.",
    "auc": "The fraction of the other eligible items that score below a target. 0.5 is chance.",
}
_RATING_DEFINITIONS = {
    "rmse": "The root mean squared error of the predicted ratings. Lower is better.",
    "mse": "The mean squared error of the predicted ratings. Lower is better.",
    "mae": "The mean absolute error of the predicted ratings. Lower is better.",
    "auc": "The probability that a liked item is predicted above a disliked one. 0.5 is chance.",
    "accuracy": "The fraction of ratings that are predicted on the correct side of the threshold.",
    "threshold": "The rating that separates likes from dislikes.",
    "true_positives": "Likes that are predicted as likes.",
    "false_positives": "Dislikes that are predicted as likes.",
    "false_negatives": "Likes that are predicted as dislikes.",
    "true_negatives": "Dislikes that are predicted as dislikes.",
}
_COST_DEFINITIONS = {
    "train_seconds": "The wall time of training, including validation and export.",
    "serve_ms": "The median time to compute one list with no cached state, without Kafka.",
    "answers_per_second": "The lists that one thread computes per second, in batches.",
    "release_mb": "The size of the release's files, in megabytes.",
}


def define_columns(task: Task, columns: Iterable[str]) -> dict[str, str]:
    """Return the definition of each of `columns`, with one entry such as `recall@k` for all cutoffs."""
    definitions = (_RATING_DEFINITIONS if task == "rating" else _RANKING_DEFINITIONS) | _COST_DEFINITIONS
    names = (f"{column.partition('@')[0]}@k" if "@" in column else column for column in columns)
    return {name: definitions[name] for name in names}

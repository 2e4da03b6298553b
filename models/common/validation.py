"""Validation of history models on held-out entries."""

from math import inf, sqrt
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.common.sparse_matrix import group_by_length
from nextpick.models.layers import require_finite
from nextpick.utils.arrays import Ints
from nextpick.utils.ranking import compute_ndcg

if TYPE_CHECKING:
    from nextpick.models.base import HistoryModel

VALIDATION_FRACTION = 0.1
MAX_VALIDATION_USERS = 2000
MIN_VALIDATION_ENTRIES = 50  # fewer would select an epoch by chance
MIN_NDCG_GAIN, MIN_RMSE_GAIN = 0.002, 0.0003  # relative
NDCG_CUTOFF = 20
RESCORED_CANDIDATE_COUNT = 100
MAX_SCORES_PER_BATCH = 1 << 22


def split_entries(data: Interactions, rng: np.random.Generator) -> tuple[Interactions, Interactions]:
    """Return training entries, at least one for each user, and validation entries of a bounded number of users."""
    lengths = np.diff(data.starts)
    quotas = np.minimum(rng.binomial(lengths, VALIDATION_FRACTION), lengths - 1)
    quotas[rng.permutation(np.flatnonzero(quotas > 0))[MAX_VALIDATION_USERS:]] = 0
    shuffled = np.lexsort((rng.random(len(data)), data.users))
    is_validation = shuffled - data.starts[data.users] < quotas[data.users]
    return data.select_entries(~is_validation), data.select_entries(is_validation)


@torch.no_grad()
def evaluate_model(model: HistoryModel, inputs: Interactions, targets: Interactions) -> float:
    """Query `model` with each user's `inputs`, and return the RMSE on `targets`, or the NDCG if the model ranks."""
    embeddings, users, total = model.get_item_embeddings(), np.unique(targets.users), 0.0
    for batch in group_by_length(users, np.diff(inputs.starts), max(1, MAX_SCORES_PER_BATCH // inputs.shape[1])):
        histories, expected = get_histories(inputs, batch, model.device), get_histories(targets, batch, model.device)
        require_finite(queries := model.encode_queries(histories))
        if model.predicts_ratings:
            rating_range = float(inputs.values.min()), float(inputs.values.max())
            predicted = model.score_candidates(queries, expected.items).clamp(*rating_range)
            total += float((predicted - expected.values)[expected.items > 0].square().sum())
        else:
            ranked = _rank_unseen_items(model, queries, embeddings, histories.items)
            is_hit = (ranked[..., None] == expected.items[:, None]).any(-1) & (ranked > 0)
            total += float(compute_ndcg(is_hit.cpu().numpy(), (expected.items > 0).sum(1).cpu().numpy()).sum())
    return sqrt(total / len(targets)) if model.predicts_ratings else total / len(users)


def measure_tuned_error(model: HistoryModel, data: Interactions, seed: int) -> dict[str, float]:
    """Return a rating model's error on a sample of `data`, or nothing if `data` is too small.

    The model has been fine-tuned on that sample, so the error is optimistic. It shows only whether that diverged.
    """
    inputs, targets = split_entries(data, np.random.default_rng(seed))
    if len(targets) < MIN_VALIDATION_ENTRIES:
        return {}
    return summarize_rating_error("tuned", evaluate_model(model, inputs, targets), inputs, targets)


def summarize_rating_error(stage: str, rmse: float, inputs: Interactions, targets: Interactions) -> dict[str, float]:
    """Return `rmse` as a metric, beside the RMSE of predicting the mean rating of `inputs` for the same `targets`."""
    mean_rmse = sqrt(np.square(targets.values - inputs.values.mean(dtype=np.float64)).mean())
    return {f"{stage}_rmse": rmse, f"{stage}_mean_rmse": mean_rmse, f"{stage}_rating_count": len(targets)}


def get_histories(data: Interactions, users: Ints, device: torch.device) -> UserHistoryBatch[Tensor]:
    return UserHistoryBatch(*(torch.from_numpy(field).to(device) for field in data.get_batch(users)))


def _rank_unseen_items(model: HistoryModel, queries: Tensor, embeddings: Tensor | None, seen_items: Tensor) -> Tensor:
    """Return [batch, at most NDCG_CUTOFF] item indices, best first."""
    scores = (queries if embeddings is None else queries @ embeddings.T).scatter(1, seen_items, -inf)
    scores[:, 0] = -inf
    scores, items = scores.topk(min(RESCORED_CANDIDATE_COUNT if model.uses_rescoring else NDCG_CUTOFF, scores.shape[1]))
    if model.uses_rescoring:
        scores = model.score_candidates(queries, items).masked_fill(scores == -inf, -inf)
        items = items.gather(1, scores.argsort(descending=True)[:, :NDCG_CUTOFF])
    return items

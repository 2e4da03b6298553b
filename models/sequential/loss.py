"""The sampled softmax loss: a softmax over the catalogue, estimated from negatives that a whole batch shares."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nextpick.features.sequence import ITEM_COLUMN
from nextpick.models.base import EMBEDDING_DIM
from nextpick.models.sequential.network import get_repeat_biases
from nextpick.models.sequential.windows import WindowBatch
from nextpick.utils.arrays import Floats, Ints, Mask

LOGIT_SCALE = 13.5  # a logit is a cosine similarity times this


class NegativeSampler:
    """Draws items in proportion to `item_counts ** power`. A catalogue of up to `max_count` items is used whole."""

    def __init__(self, item_counts: Ints, power: float, max_count: int) -> None:
        weights = (item_counts + 1.0) ** power
        weights[0] = 0
        self._probabilities, self._max_count = weights / weights.sum(), max_count
        self._cumulative = self._probabilities.cumsum()

    def sample_items(self, rng: np.random.Generator, count: int) -> tuple[Ints, Floats]:
        """Return sorted items, and the log of each one's importance weight."""
        if (item_count := len(self._probabilities) - 1) <= self._max_count:
            return np.arange(1, item_count + 1), np.zeros(item_count, np.float32)
        quantiles = (np.arange(count) + rng.random(count)) / count
        items = self._cumulative.searchsorted(quantiles, "right").clip(1, item_count)
        return items, -np.log(count * self._probabilities[items]).astype(np.float32)


class _LogSumExp(torch.autograd.Function):
    """Reduces each query's logits. Autograd would need another pass to scale the [cases, negatives] matrix."""

    @staticmethod
    def forward(context: Any, queries: Tensor, negatives: Tensor, log_weights: Tensor, hits: Tensor) -> Tensor:
        logits = torch.nn.functional.linear(queries, negatives, log_weights)
        logits.view(-1).index_fill_(0, hits[0] * len(negatives) + hits[1], -torch.inf)
        # Cosines are bounded, so the exponentials cannot overflow, and no pass is needed to find the maximum.
        totals = logits.exp_().sum(-1, keepdim=True).float() + 1e-30
        context.save_for_backward(queries, negatives, logits, totals)
        return totals.log()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, negatives, odds, totals = context.saved_tensors
        scales, dtype = gradients[0] / totals, odds.dtype
        return odds @ negatives.to(dtype) * scales, (odds.T @ (queries * scales).to(dtype)).float(), None, None


def compute_sampled_softmax_loss(
    queries: Tensor,
    exact_scores: Tensor,
    negatives: Tensor,
    log_weights: Tensor,
    accidental_hits: Tensor,
    case_weights: Tensor | None = None,
) -> Tensor:
    """Return the mean cross-entropy of unit `queries` [cases, dim] against `negatives` [count, dim].

    `exact_scores` [cases, any] are for the items that are always scored, the target first. `accidental_hits` [2, any]
    lists the (case, negative) pairs in which the negative is one of those items, and so must not count again.
    `case_weights` [cases] sum to 1, and are equal by default.
    """
    negative_mass = _LogSumExp.apply(queries * LOGIT_SCALE, negatives, log_weights, accidental_hits)
    losses = -torch.cat([exact_scores * LOGIT_SCALE, negative_mass], 1).log_softmax(1)[:, 0]
    return losses.mean() if case_weights is None else (losses * case_weights).sum()


def score_session_items(queries: Tensor, embeddings: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
    """Return cosines and repeat biases [batch, steps, steps]: after each step, for the item of each step.

    An item that occurs several times has the sum of its biases at each occurrence.
    """
    steps = torch.arange(items.shape[1], device=items.device)
    lags = steps[:, None] - steps
    biases = get_repeat_biases(queries, len(steps)).gather(2, lags.clamp(min=0).expand(len(items), -1, -1))
    is_same_item = items[:, :, None] == items[:, None, :]
    return queries[..., :EMBEDDING_DIM] @ embeddings.transpose(1, 2), (biases * (lags >= 0)) @ is_same_item.float()


def mask_session_items(batch: WindowBatch, negatives: Ints) -> tuple[Mask, Mask, Ints]:
    """Return masks [cases, steps] of the distinct items so far that are and are not the target, and accidental hits."""
    items, (rows, case_steps) = batch.inputs[..., ITEM_COLUMN], batch.is_case.nonzero()
    steps = np.arange(items.shape[1])
    is_first_occurrence = (items[:, :, None] == items[:, None, :]).argmax(2) == steps
    is_seen = is_first_occurrence[rows] & (steps <= case_steps[:, None])
    is_target = is_seen & (items[rows] == batch.targets[:, None])
    cases, columns = (is_negative := is_seen & ~is_target).nonzero()
    hits = find_accidental_hits(np.concatenate([batch.targets, items[rows[cases], columns]]), negatives)
    hits[0] = np.concatenate([np.arange(len(rows)), cases])[hits[0]]
    return is_target, is_negative, hits


def find_accidental_hits(items: Ints, negatives: Ints) -> Ints:
    """Return [2, any]: each pair of an index into `items` and one into the sorted `negatives` with the same item."""
    starts = negatives.searchsorted(items)
    counts = negatives.searchsorted(items, "right") - starts
    indices = np.repeat(np.arange(len(items)), counts)
    return np.stack([indices, np.arange(len(indices)) + (starts - counts.cumsum() + counts)[indices]])

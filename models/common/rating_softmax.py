"""The base of rbm and acf: a softmax over rating levels for each item, and one layer of hidden units."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.hyperparameters import Count, Dimension, NonNegative, Positive
from nextpick.models.layers import append_ones, create_embeddings, gather_rows


class RatingSoftmaxConfig(HistoryConfig, frozen=True):
    patience: Count = 4
    hidden_dim: Dimension = 32
    max_levels: Count = 10
    prior_rating_count: Positive = 10.0  # pseudo-counts from the global rating distribution in each item's biases
    l2_weight: NonNegative = 10.0
    shared_scale: Positive = 0.4  # slows the shared weights, each change of which is summed over a whole history


class LevelWeights(nn.Module):
    """Each item's weights [levels, hidden_dim]: its own term plus a shared term, which is all that a rare item has."""

    def __init__(self, item_count: int, level_count: int, config: RatingSoftmaxConfig) -> None:
        super().__init__()
        self.shared_scale = config.shared_scale
        self.per_item = create_embeddings(item_count, level_count * config.hidden_dim)
        self.shared = nn.Parameter(torch.zeros(level_count, config.hidden_dim))

    def gather_batch(self, batch: SampledBatch) -> tuple[Tensor, Tensor]:
        """Return the weights [columns × levels, hidden_dim] to train, and the L2 penalty of the per-item terms."""
        per_item = gather_rows(self.per_item, batch.column_ids)
        return self.add_shared(per_item).flatten(0, 1), batch.compute_l2_penalty(per_item)

    def add_shared(self, per_item: Tensor) -> Tensor:
        """Map rows of `per_item` to complete weights [..., levels, hidden_dim]."""
        return per_item.unflatten(-1, self.shared.shape) + self.shared_scale * self.shared


class RatingSoftmaxModel(HistoryModel):
    """Predicts the expected rating, Σ k p_k.

    A hidden unit is -1 or 1. That is the same machine as with 0 and 1, but its visible biases are then the log
    frequencies of the levels, which are counted instead of learned.
    """

    config = RatingSoftmaxConfig()
    predicts_ratings = uses_rescoring = True
    levels: Tensor
    level_biases: Tensor

    def __init__(self, data: Interactions, config: RatingSoftmaxConfig) -> None:
        super().__init__(data, config)
        if len(levels := np.unique(data.values)) > config.max_levels:
            levels = np.linspace(levels[0], levels[-1], config.max_levels, dtype=np.float32)
        self.register_buffer("levels", torch.from_numpy(levels))
        self.register_buffer("level_biases", torch.zeros(data.shape[1], len(levels)))
        self.encoder = LevelWeights(data.shape[1], len(levels), config)
        self.hidden_biases = nn.Parameter(torch.zeros(config.hidden_dim))

    def get_decoder(self) -> LevelWeights:
        return self.encoder

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return append_ones(self._encode_histories(histories).tanh())

    def get_item_embeddings(self) -> Tensor:
        """Linearise the prediction in the hidden units."""
        probabilities, decoder = self.level_biases.softmax(1), self.get_decoder()
        mean_ratings = probabilities @ self.levels[:, None]
        slopes = (probabilities * (self.levels - mean_ratings))[:, None] @ decoder.add_shared(decoder.per_item)
        return torch.cat([slopes[:, 0], mean_ratings], 1)

    def score_candidates(self, queries: Tensor, candidates: Tensor) -> Tensor:
        weights = self.get_decoder().add_shared(torch.embedding(self.get_decoder().per_item, candidates))
        logits = (weights * queries[:, None, None, : self.config.hidden_dim]).sum(3)
        return ((logits + torch.embedding(self.level_biases, candidates)).softmax(2) * self.levels).sum(2)

    def _find_levels(self, ratings: Tensor) -> Tensor:
        return (ratings.unsqueeze(-1) - self.levels).abs().argmin(-1)

    def _initialize_biases(self, data: Interactions) -> None:
        items, ratings = (torch.from_numpy(array).to(self.device) for array in (data.items, data.values))
        item_levels = items * len(self.levels) + self._find_levels(ratings)
        counts = item_levels.bincount(minlength=self.level_biases.numel()).view_as(self.level_biases)
        level_counts = counts.sum(0) + 1
        self.level_biases.copy_((counts + self.config.prior_rating_count * level_counts / level_counts.sum()).log())

    def _encode_histories(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        """Return the pre-activations [batch, hidden_dim] of the hidden units, in a form that exports."""
        levels, per_item = self._find_levels(histories.values), self.encoder.per_item.view(-1, self.config.hidden_dim)
        weights = torch.embedding(per_item, histories.items * len(self.levels) + levels)
        weights = weights + torch.embedding(self.config.shared_scale * self.encoder.shared, levels)
        return ((histories.items > 0).float().unsqueeze(1) @ weights).squeeze(1) + self.hidden_biases

    def _encode_batch(self, batch: SampledBatch, weights: Tensor, levels: Tensor, input_mask: Tensor) -> Tensor:
        """Return the pre-activations [rows, hidden_dim] of the hidden units, given each entry's level."""
        item_levels = replace(batch, columns=batch.columns * len(self.levels) + levels)
        return item_levels.sum_embeddings(weights, input_mask) + self.hidden_biases

    def _decode_batch(self, batch: SampledBatch, weights: Tensor, hidden: Tensor) -> Tensor:
        """Return logits [entries, levels]. Items that a user has not rated are not reconstructed."""
        logits = (hidden @ weights.T).view(-1, len(self.levels))
        entry_logits = logits.index_select(0, batch.rows * len(batch.column_ids) + batch.columns)
        return entry_logits + self.level_biases[batch.column_ids[batch.columns]]

    def _compute_contrastive_loss(self, batch: SampledBatch, condition: Tensor | float = 0) -> Tensor:
        """Return the data's free energy minus a reconstruction's, whose gradient is contrastive divergence."""
        weights, penalty = self.encoder.gather_batch(batch)
        ones = torch.ones_like(batch.values)
        positive = self._encode_batch(batch, weights, self._find_levels(batch.values), ones) + condition
        with torch.no_grad():  # one step of Gibbs sampling
            hidden = 2 * (2 * positive).sigmoid().bernoulli() - 1
            cumulative = self._decode_batch(batch, weights, hidden).T.contiguous().softmax(0).cumsum(0)[:-1]
            levels = (cumulative < torch.rand_like(ones)).sum(0)
        negative = self._encode_batch(batch, weights, levels, ones) + condition
        return (negative.logaddexp(-negative) - positive.logaddexp(-positive)).sum() + self.config.l2_weight * penalty

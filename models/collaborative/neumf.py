"""Neural matrix factorisation (He et al. 2017), with a user's embeddings pooled from their history."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
    compute_mean_degree,
)
from nextpick.models.hyperparameters import Count, Decay, Dimension, LearningRate, NonNegative, Range, Rate, SearchSpace
from nextpick.models.layers import (
    append_ones,
    create_embeddings,
    gather_rows,
    pool_embeddings,
)
from nextpick.models.optimizers import EpochRunner


class NeuMfConfig(HistoryConfig, frozen=True):
    patience: Count = 5
    gmf_dim: Dimension = 48
    mlp_dim: Dimension = 16
    negatives_per_positive: Count = 4
    negative_count: Count = 512  # sampled items that a batch adds to its own, to draw negatives from
    target_rate: Rate = 0.5  # the fraction of the entries that are predicted from the rest
    l2_weight: NonNegative = 0.03  # times the mean degree
    learning_rate: LearningRate = 0.03
    lr_decay: Decay = 0.9

    search_space = SearchSpace(
        gmf_dim=[16, 32, 48, 96],
        mlp_dim=[8, 16, 32],
        l2_weight=Range(0.003, 0.3, log=True),
        learning_rate=Range(0.005, 0.1, log=True),
    )


class NeuMf(HistoryModel):
    """The logit is wᵀ[p ⊙ q; MLP(p'; q')]. The product (GMF) retrieves the candidates, and the whole model ranks them.

    A user's query is [w ⊙ p, 1, p'], and an item's embedding is [q, bias, q'].
    """

    config = NeuMfConfig()
    uses_rescoring = True

    def __init__(self, data: Interactions, config: NeuMfConfig) -> None:
        super().__init__(data, config)
        gmf_dim, mlp_dim, half_dim = config.gmf_dim, config.mlp_dim, config.mlp_dim // 2
        self.input_embeddings = create_embeddings(data.shape[1], gmf_dim + mlp_dim)
        self.item_embeddings = create_embeddings(data.shape[1], gmf_dim + 1 + mlp_dim)
        self.gmf_weights = nn.Parameter(torch.ones(gmf_dim))
        # The first layer is split by its two inputs, so that the user's half is computed once.
        self.user_layer = nn.Linear(mlp_dim, mlp_dim)
        self.item_layer = nn.Linear(mlp_dim, mlp_dim, bias=False)
        self.mlp = nn.Sequential(nn.ReLU(), nn.Linear(mlp_dim, half_dim), nn.ReLU(), nn.Linear(half_dim, 1))
        self.runner = EpochRunner(config.learning_rate, config.lr_decay)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        config, matrix = self.config, SparseMatrix.group_by_user(data)
        if not self.runner.epoch_count:
            self.item_embeddings.data[:, config.gmf_dim] = matrix.compute_log_odds(config.negatives_per_positive)
        loss = partial(self._compute_loss, l2_weight=config.l2_weight * compute_mean_degree(data))
        return self.runner.run_epochs(self, lambda: matrix.make_batches(rng, self.device, config.negative_count), loss)

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return self._project_users(pool_embeddings(self.input_embeddings, histories.items))

    def get_item_embeddings(self) -> Tensor:
        """Approximate the MLP by a bias: its output for a user who has no history."""
        gmf, bias, mlp = self.item_embeddings.split([self.config.gmf_dim, 1, self.config.mlp_dim], 1)
        return torch.cat([gmf, bias + self.mlp(self.user_layer.bias + self.item_layer(mlp)), torch.zeros_like(mlp)], 1)

    def score_candidates(self, queries: Tensor, candidates: Tensor) -> Tensor:
        return self._compute_logits(queries, torch.embedding(self.item_embeddings, candidates))

    def _project_users(self, pooled: Tensor) -> Tensor:
        gmf, mlp = pooled.split([self.config.gmf_dim, self.config.mlp_dim], 1)
        return torch.cat([append_ones(gmf * self.gmf_weights), self.user_layer(mlp)], 1)

    def _compute_logits(self, queries: Tensor, items: Tensor) -> Tensor:
        """Map `queries` [batch, dim] and the item embeddings `items` [batch, any, dim] to [batch, any]."""
        dims = [self.config.gmf_dim + 1, self.config.mlp_dim]
        (user_gmf, user_mlp), (item_gmf, item_mlp) = queries.unsqueeze(1).split(dims, 2), items.split(dims, 2)
        return (user_gmf * item_gmf).sum(2) + self.mlp(user_mlp + self.item_layer(item_mlp)).squeeze(2)

    def _compute_loss(self, batch: SampledBatch, l2_weight: float) -> Tensor:
        inputs = gather_rows(self.input_embeddings, batch.column_ids)
        items = gather_rows(self.item_embeddings, batch.column_ids)
        input_mask, rows, positives = batch.sample_targets(self.config.target_rate)
        negatives = batch.sample_negatives(len(rows), self.config.negatives_per_positive)
        queries = self._project_users(batch.pool_embeddings(inputs, input_mask)).index_select(0, rows[:, 0])
        logits = self._compute_logits(queries, torch.embedding(items, torch.cat([positives, negatives], 1)))
        loss = softplus(-logits[:, 0]).sum() + (softplus(logits[:, 1:]) * batch.is_unobserved(rows, negatives)).sum()
        # Without a penalty of their own, the dense layers would grow to undo the penalty on the embeddings.
        dense_weights = (weights for name, weights in self.named_parameters() if not name.endswith("_embeddings"))
        penalty = batch.column_fractions.mean() * sum(weights.square().sum() for weights in dense_weights)
        penalty = penalty + batch.compute_l2_penalty(inputs) + batch.compute_l2_penalty(items)
        return loss + l2_weight * (penalty - batch.compute_l2_penalty(items[:, self.config.gmf_dim, None]))

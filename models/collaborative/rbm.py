"""Restricted Boltzmann machines for ratings (Salakhutdinov, Mnih and Hinton 2007)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.common.rating_softmax import RatingSoftmaxConfig, RatingSoftmaxModel
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
)
from nextpick.models.hyperparameters import Decay, LearningRate, NonNegative, Range, SearchSpace
from nextpick.models.layers import (
    create_embeddings,
    gather_rows,
)
from nextpick.models.optimizers import EpochRunner


class RbmConfig(RatingSoftmaxConfig, frozen=True):
    learning_rate: LearningRate = 0.01
    lr_decay: Decay = 0.92
    condition_l2_weight: NonNegative = 5.0  # for `ConditionalRbm` only

    search_space = SearchSpace(
        hidden_dim=[16, 32, 64, 128], l2_weight=Range(1, 100, log=True), learning_rate=Range(0.002, 0.05, log=True)
    )


class Rbm(RatingSoftmaxModel):
    """Each user's machine has visible units for their rated items only. Serving is one mean-field pass."""

    config = RbmConfig()

    def __init__(self, data: Interactions, config: RbmConfig) -> None:
        super().__init__(data, config)
        self.runner = EpochRunner(config.learning_rate, config.lr_decay)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        self._initialize_biases(data)
        matrix = SparseMatrix.group_by_user(data)
        return self.runner.run_epochs(self, lambda: matrix.make_batches(rng, self.device), self._compute_loss)

    def _compute_loss(self, batch: SampledBatch) -> Tensor:
        return self._compute_contrastive_loss(batch)


class ConditionalRbm(Rbm):
    """An interaction with an item also shifts the hidden units, whatever its rating."""

    def __init__(self, data: Interactions, config: RbmConfig) -> None:
        super().__init__(data, config)
        self.conditions = create_embeddings(data.shape[1], config.hidden_dim, init_std=0)

    def _compute_loss(self, batch: SampledBatch) -> Tensor:
        conditions = gather_rows(self.conditions, batch.column_ids)
        loss = self._compute_contrastive_loss(batch, batch.sum_embeddings(conditions, torch.ones_like(batch.values)))
        return loss + self.config.condition_l2_weight * batch.compute_l2_penalty(conditions)

    def _encode_histories(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return super()._encode_histories(histories) + torch.embedding(self.conditions, histories.items).sum(1)

"""The collaborative denoising autoencoder (Wu, DuBois, Zheng and Ester 2016)."""

from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
    compute_mean_degree,
)
from nextpick.models.hyperparameters import (
    Count,
    Decay,
    Dimension,
    Fraction,
    LearningRate,
    NonNegative,
    Positive,
    Range,
    Rate,
    SearchSpace,
)
from nextpick.models.layers import (
    append_ones,
    create_embeddings,
    gather_rows,
    pool_embeddings,
)
from nextpick.models.optimizers import EpochRunner


class CdaeConfig(HistoryConfig, frozen=True):
    patience: Count = 5
    hidden_dim: Dimension = 64
    hidden_gain: Positive = 3.0  # the slope of a sigmoid is otherwise at most a quarter
    noise: Literal["masking", "gaussian"] = "masking"
    mask_rate: Rate = 0.5
    noise_std: Positive = 1.0
    user_embedding_rate: Fraction = 0.2  # the fraction of a batch's users whose own embedding is added
    negatives_per_positive: Count = 5
    negative_count: Count = 512  # sampled items that represent the negatives of a whole batch
    l2_weight: NonNegative = 0.009  # times the mean degree
    user_l2_weight: NonNegative = 1.0
    learning_rate: LearningRate = 0.04
    lr_decay: Decay = 0.9

    search_space = SearchSpace(
        hidden_dim=[16, 32, 64, 128, 256],
        mask_rate=Range(0.1, 0.8),
        l2_weight=Range(0.001, 0.1, log=True),
        learning_rate=Range(0.005, 0.1, log=True),
    )


class Cdae(HistoryModel):
    """z = sigmoid(Wᵀỹ + V_u + b) reconstructs the history y from a corrupted ỹ. Serving has no noise, and V_u = 0."""

    config = CdaeConfig()

    def __init__(self, data: Interactions, config: CdaeConfig) -> None:
        super().__init__(data, config)
        self.encoder = create_embeddings(data.shape[1], config.hidden_dim)
        self.decoder = create_embeddings(data.shape[1], config.hidden_dim + 1)  # the last column is the item's bias
        self.user_embeddings = nn.Parameter(torch.zeros(data.shape[0], config.hidden_dim))
        self.bias = nn.Parameter(torch.zeros(config.hidden_dim))
        self.runner = EpochRunner(config.learning_rate, config.lr_decay)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        config, matrix = self.config, SparseMatrix.group_by_user(data)
        if not self.runner.epoch_count:
            self.decoder.data[:, -1] = matrix.compute_log_odds(config.negatives_per_positive)
        loss = partial(self._compute_loss, l2_weight=config.l2_weight * compute_mean_degree(data))
        return self.runner.run_epochs(self, lambda: matrix.make_batches(rng, self.device, config.negative_count), loss)

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return self._compute_hidden(pool_embeddings(self.encoder, histories.items))

    def get_item_embeddings(self) -> Tensor:
        return self.decoder

    def _compute_hidden(self, inputs: Tensor) -> Tensor:
        # Centring gives the same model with other item biases, and is far better conditioned.
        return append_ones(self.config.hidden_gain * ((inputs + self.bias).sigmoid() - 0.5))

    def _compute_loss(self, batch: SampledBatch, l2_weight: float) -> Tensor:
        encoder, decoder = gather_rows(self.encoder, batch.column_ids), gather_rows(self.decoder, batch.column_ids)
        config, users = self.config, gather_rows(self.user_embeddings, batch.row_ids)
        if config.noise == "masking":
            inputs = batch.sample_mask(1 - config.mask_rate)
            targets = 1 - inputs  # copying the unmasked items would predict nothing
        else:
            inputs, targets = 1 + config.noise_std * torch.randn_like(batch.values), torch.ones_like(batch.values)
        user_mask = torch.rand_like(users[:, :1]) < config.user_embedding_rate
        logits = self._compute_hidden(batch.pool_embeddings(encoder, inputs) + users * user_mask) @ decoder.T
        # Only the logistic loss's gradient is computed: the loss itself would take longer than the rest of a step.
        gradients = logits.detach().sigmoid()
        positive_gradients = targets * (gradients[batch.rows, batch.columns] - 1)
        # The weights make the batch's other columns count as `negatives_per_positive` uniform draws for each positive.
        gradients.mul_(batch.sum_by_row(targets) * config.negatives_per_positive / len(self.decoder))
        gradients.div_(batch.column_probabilities)[batch.rows, batch.columns] = positive_gradients
        penalty = l2_weight * (batch.compute_l2_penalty(encoder) + batch.compute_l2_penalty(decoder[:, :-1]))
        return gradients.flatten() @ logits.flatten() + penalty + config.user_l2_weight * users.square().sum()

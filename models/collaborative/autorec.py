"""AutoRec (Sedhain, Menon, Sanner and Xie 2015): an autoencoder of each item's, or each user's, ratings."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.least_squares import FoldIn, Objective
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
)
from nextpick.models.hyperparameters import Count, Decay, Dimension, LearningRate, NonNegative, Range, Rate, SearchSpace
from nextpick.models.layers import (
    append_ones,
    create_embeddings,
    gather_rows,
)
from nextpick.models.optimizers import EpochRunner


class AutoRecConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 20
    patience: Count = 4
    hidden_dim: Dimension = 64
    input_dropout: Rate = 0.3
    encoder_l2_weight: NonNegative = 30.0
    decoder_l2_weight: NonNegative = 60.0
    bias_l2_weight: NonNegative = 5.0
    learning_rate: LearningRate = 0.005
    lr_decay: Decay = 0.92

    search_space = SearchSpace(
        hidden_dim=[16, 32, 64, 128, 256],
        input_dropout=Range(0, 0.6),
        encoder_l2_weight=Range(3, 300, log=True),
        decoder_l2_weight=Range(3, 300, log=True),
        learning_rate=Range(0.001, 0.02, log=True),
    )


class _AutoRec(HistoryModel):
    """r̂ = W sigmoid(V r + μ) + b, with squared error on observed ratings only. Ratings are standardised.

    Each row of W is a shared row plus its own, so that a rare output falls back to the average one.
    """

    config = AutoRecConfig()
    predicts_ratings = True

    def __init__(self, data: Interactions, config: AutoRecConfig, input_count: int) -> None:
        super().__init__(data, config)
        self.rating_mean, self.rating_std = float(data.values.mean()), float(data.values.std()) or 1.0
        self.encoder = create_embeddings(input_count, config.hidden_dim)
        self.decoder = create_embeddings(input_count, config.hidden_dim + 1)  # the last column is b
        self.bias = nn.Parameter(torch.zeros(config.hidden_dim))
        self.shared_decoder = nn.Parameter(0.01 * torch.randn(config.hidden_dim + 1))
        self.runner = EpochRunner(config.learning_rate, config.lr_decay)

    def _train_on_rows(self, matrix: SparseMatrix, rng: np.random.Generator) -> Iterator[None]:
        return self.runner.run_epochs(self, lambda: matrix.make_batches(rng, self.device), self._compute_loss)

    def _standardize_ratings(self, ratings: Tensor) -> Tensor:
        return (ratings - self.rating_mean) / self.rating_std

    def _compute_hidden(self, inputs: Tensor) -> Tensor:
        # The units are centred, and the constant is scaled so that the decoder's L2 weight also suits the biases.
        constant = (self.config.decoder_l2_weight / self.config.bias_l2_weight) ** 0.5
        return nn.functional.pad(2 * (inputs + self.bias).sigmoid() - 1, (0, 1), value=constant)

    def _compute_loss(self, batch: SampledBatch) -> Tensor:
        encoder, decoder = gather_rows(self.encoder, batch.column_ids), gather_rows(self.decoder, batch.column_ids)
        ratings, keep_rate = self._standardize_ratings(batch.values), 1 - self.config.input_dropout
        hidden = self._compute_hidden(batch.sum_embeddings(encoder, ratings * batch.sample_mask(keep_rate) / keep_rate))
        errors = (hidden @ (decoder + self.shared_decoder).T)[batch.rows, batch.columns] - ratings
        loss = errors.square().sum() + self.config.encoder_l2_weight * batch.compute_l2_penalty(encoder)
        return loss + self.config.decoder_l2_weight * batch.compute_l2_penalty(decoder)


class UserAutoRec(_AutoRec):
    """Encodes a user's ratings, so serving is one forward pass of the encoder."""

    def __init__(self, data: Interactions, config: AutoRecConfig) -> None:
        super().__init__(data, config, input_count=data.shape[1])

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        return self._train_on_rows(SparseMatrix.group_by_user(data), rng)

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        ratings = self._standardize_ratings(histories.values).unsqueeze(1)
        return append_ones(self._compute_hidden((ratings @ torch.embedding(self.encoder, histories.items)).squeeze(1)))

    def get_item_embeddings(self) -> Tensor:
        return nn.functional.pad(self.rating_std * (self.decoder + self.shared_decoder), (0, 1), value=self.rating_mean)


class ItemAutoRec(_AutoRec):
    """Encodes an item's ratings. A user is a row of the decoder, found by ridge regression on the items' codes."""

    item_codes: Tensor
    baseline_ratings: Tensor  # each item's predicted rating by a user who has no history

    def __init__(self, data: Interactions, config: AutoRecConfig) -> None:
        super().__init__(data, config, input_count=data.shape[0])
        self.register_buffer("item_codes", torch.zeros(data.shape[1], config.hidden_dim + 1))
        self.register_buffer("baseline_ratings", torch.zeros(data.shape[1], 1))
        self.fold_in = FoldIn(data.shape[1], config.hidden_dim + 1, iteration_count=6)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        matrix, codes = SparseMatrix.group_by_item(data), self.item_codes
        for _ in self._train_on_rows(matrix, rng):
            with torch.no_grad():
                inputs = codes.new_zeros(len(codes), self.config.hidden_dim)
                for batch in matrix.make_batches(rng, self.device):
                    ratings = self._standardize_ratings(batch.values)
                    inputs[batch.row_ids] = batch.sum_embeddings(self.encoder[batch.column_ids], ratings)
                codes.copy_(self._compute_hidden(inputs))
                self.baseline_ratings.copy_(self.rating_mean + self.rating_std * codes @ self.shared_decoder[:, None])
            self.fold_in.set_item_factors(codes, Objective(self.config.decoder_l2_weight))
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        residuals = histories.values - torch.embedding(self.baseline_ratings, histories.items).squeeze(2)
        return append_ones(self.fold_in(histories.items, residuals))

    def get_item_embeddings(self) -> Tensor:
        return torch.cat([self.item_codes, self.baseline_ratings], 1)

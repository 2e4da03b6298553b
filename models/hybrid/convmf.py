"""Convolutional matrix factorisation (Kim et al. 2016): an item is a CNN's encoding of its text plus an offset."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.item_features import tokenize_items
from nextpick.models.common.least_squares import FoldIn, Objective, update_factors
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
    group_by_length,
)
from nextpick.models.hyperparameters import (
    Count,
    Dimension,
    LearningRate,
    NonNegative,
    Positive,
    Range,
    Rate,
    SearchSpace,
)
from nextpick.models.layers import (
    append_ones,
    apply_dropout,
    create_zero_linear,
)
from nextpick.models.optimizers import EpochRunner
from nextpick.utils.arrays import Ints, pad_rows


class ConvMfConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 8
    patience: Count = 2
    embedding_dim: Dimension = 32  # the last factor is a bias
    bias_scale: Positive = 1.7  # multiplies a bias, so that the shared L2 weight constrains it less than other factors
    l2_weight: NonNegative = 0.6  # times the noise level of the dataset, for ratings of unit variance
    min_l2_weight: NonNegative = 5.0
    learning_rate: LearningRate = 0.002
    max_words: Count = 150
    word_dim: Dimension = 32
    filter_count: Dimension = 32
    kernel_sizes: tuple[Count, ...] = 3, 4, 5
    hidden_dim: Dimension = 64
    dropout: Rate = 0.2

    search_space = SearchSpace(
        embedding_dim=[16, 32, 64],
        l2_weight=Range(0.1, 3, log=True),
        dropout=Range(0, 0.5),
        learning_rate=Range(0.0005, 0.01, log=True),
    )


class TextCnn(nn.Module):
    """Maps word indices [batch, any], padded with 0, to factors [batch, embedding_dim]."""

    def __init__(self, word_count: int, config: ConvMfConfig) -> None:
        super().__init__()
        self.config, sizes = config, config.kernel_sizes
        self.words = nn.Embedding.from_pretrained(0.1 * torch.randn(word_count, config.word_dim), freeze=False)
        self.convolutions = nn.ModuleList(nn.Conv1d(config.word_dim, config.filter_count, size) for size in sizes)
        self.hidden = nn.Linear(len(sizes) * config.filter_count, config.hidden_dim)
        self.output = create_zero_linear(config.hidden_dim, config.embedding_dim)

    def forward(self, words: Tensor) -> Tensor:
        mask = (words > 0)[:, None]
        embeddings = nn.functional.pad(self.words(words).transpose(1, 2) * mask, (0, max(self.config.kernel_sizes) - 1))
        pooled = [(layer(embeddings)[..., : words.shape[1]] * mask).max(-1).values for layer in self.convolutions]
        hidden = self.hidden(torch.cat(pooled, 1).relu()).tanh()
        return self.output(apply_dropout(hidden, self.config.dropout, self.training)).tanh()


class ConvMf(HistoryModel):
    """rating = mean + std × (user bias + item bias + u·v), on observed ratings only. The CNN also predicts biases."""

    config = ConvMfConfig()
    predicts_ratings = True
    item_factors: Tensor
    rating_mean: Tensor
    rating_std: Tensor

    def __init__(self, data: Interactions, config: ConvMfConfig) -> None:
        super().__init__(data, config)
        self._texts = [words[: config.max_words] for words in tokenize_items(data.item_metadata)]
        self._text_lengths = np.array(list(map(len, self._texts)))
        self.cnn = TextCnn(1 + max(max(words, default=0) for words in self._texts), config)
        self.runner = EpochRunner(config.learning_rate)
        self.register_buffer("item_factors", 0.1 * torch.randn(data.shape[1], config.embedding_dim))
        self.register_buffer("rating_mean", torch.zeros(()))
        self.register_buffer("rating_std", torch.ones(()))
        self.fold_in = FoldIn(data.shape[1], config.embedding_dim, iteration_count=6)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        self.rating_mean.fill_(float(data.values.mean()))
        self.rating_std.fill_(float(data.values.std()) or 1)
        ratings = (data.values - self.rating_mean.item()) / self.rating_std.item()
        # Noise alone creates patterns as strong as the square roots of the lengths of an entry's row and column.
        noise_level = sum(np.bincount(indices)[indices].mean() ** 0.5 for indices in (data.users, data.items))
        objective = Objective(max(self.config.min_l2_weight, self.config.l2_weight * float(noise_level)))
        items, users = self.item_factors, self.item_factors.new_zeros(data.shape[0], self.config.embedding_dim)
        batches = list(group_by_length(np.unique(data.items), self._text_lengths))
        cnn_epochs = self.runner.run_epochs(
            self.cnn,
            lambda: (batches[index] for index in rng.permutation(len(batches))),
            lambda batch: (self._encode_texts(batch) - items[batch]).square().sum(),
        )
        anchors = self._compute_anchors()
        while True:
            by_user = SparseMatrix.group_by_user(data, ratings - self._get_biases(items).cpu().numpy()[data.items])
            update_factors(users, self._get_regressors(items), by_user, objective)
            by_item = SparseMatrix.group_by_item(data, ratings - self._get_biases(users).cpu().numpy()[data.users])
            update_factors(items, self._get_regressors(users), by_item, objective, anchors)
            next(cnn_epochs)
            anchors = self._compute_anchors()
            update_factors(items, self._get_regressors(users), by_item, objective, anchors)
            self.fold_in.set_item_factors(self._get_regressors(items), objective)
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        ratings = (histories.values - self.rating_mean) / self.rating_std
        residuals = ratings - self._get_biases(self.item_factors)[histories.items]
        return append_ones(self.rating_std * self.fold_in(histories.items, residuals))

    def get_item_embeddings(self) -> Tensor:
        baseline_ratings = self.rating_mean + self.rating_std * self._get_biases(self.item_factors)[:, None]
        return torch.cat([self._get_regressors(self.item_factors), baseline_ratings], 1)

    def _get_biases(self, factors: Tensor) -> Tensor:
        return self.config.bias_scale * factors[:, -1]

    def _get_regressors(self, factors: Tensor) -> Tensor:
        """Replace the bias column of `factors` with the constant that multiplies the other side's bias."""
        return nn.functional.pad(factors[:, :-1], (0, 1), value=self.config.bias_scale)

    def _encode_texts(self, items: Ints) -> Tensor:
        return self.cnn(torch.from_numpy(pad_rows([self._texts[item] for item in items], np.int64)).to(self.device))

    @torch.no_grad()
    def _compute_anchors(self) -> Tensor:
        self.cnn.eval()
        anchors = torch.zeros_like(self.item_factors)
        for batch in group_by_length(np.arange(1, len(anchors)), self._text_lengths):
            anchors[batch] = self._encode_texts(batch)
        self.cnn.train()
        return anchors

"""Trust-aware matrix factorisation, initialised by an autoencoder (Deng et al. 2016)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.autoencoder import Autoencoder, AutoencoderConfig
from nextpick.models.common.least_squares import FoldIn, create_implicit_objective, update_factors
from nextpick.models.common.sparse_batch import SparseBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
    binarize_matrix,
)
from nextpick.models.hyperparameters import Count, Dimension, Fraction, Positive, Range, SearchSpace

USER_BATCH_SIZE = 1024
USER_FACTORS_NAME = "tastes"  # the buffer's name in stored graphs, by which erasure finds it; see the model's spec


class SocialConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 10
    patience: Count = 2
    embedding_dim: Dimension = 64
    autoencoder: AutoencoderConfig = AutoencoderConfig()
    code_scale: Positive = 0.1
    # the fraction of a user's L2 penalty that is centred on their friends instead of on zero
    trust_weight: Fraction = 0.5
    friend_prior_count: Positive = 2.0  # in a query, the friends' mean weighs as much as this many of the user's items

    search_space = SearchSpace(
        embedding_dim=[32, 64, 128], trust_weight=Range(0.05, 0.9), friend_prior_count=Range(0.2, 20, log=True)
    )


class Social(HistoryModel):
    """A query blends the user's factors with the mean of their friends', whose weight falls as the history grows.

    If none of a user's friends has a history, the mean of all users replaces the friends' mean.
    """

    config = SocialConfig()
    item_factors: Tensor
    mean_user_factors: Tensor

    def __init__(self, data: Interactions, config: SocialConfig) -> None:
        super().__init__(data, config)
        self.register_buffer("item_factors", torch.zeros(data.shape[1], config.embedding_dim))
        self.register_buffer(USER_FACTORS_NAME, torch.zeros(data.user_count + 1, config.embedding_dim))
        self.register_buffer("mean_user_factors", torch.zeros(config.embedding_dim))
        self.fold_in = FoldIn(data.shape[1], config.embedding_dim, iteration_count=4)

    @property
    def user_factors(self) -> Tensor:
        """[user_count + 1, embedding_dim], with zeros for a user who has no entries."""
        return getattr(self, USER_FACTORS_NAME)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        ones, objective = np.ones_like(data.values), create_implicit_objective(data)
        by_user, by_item = SparseMatrix.group_by_user(data, ones), SparseMatrix.group_by_item(data, ones)
        lengths = torch.from_numpy(by_user.row_lengths).to(self.device)[:, None]
        friends, is_active = torch.from_numpy(data.friends).to(self.device), lengths > 0
        items, users = self.item_factors, self.item_factors.new_zeros(data.shape[0], self.config.embedding_dim)
        if not items.any():
            update_factors(items, self._pretrain_user_factors(data, rng) * is_active, by_item, objective)
        while True:
            priors = self.mean_user_factors.repeat(len(users), 1)
            priors[: len(friends)] = torch.cat(list(map(self._average_friends, friends.split(USER_BATCH_SIZE))))
            update_factors(users, items, by_user, objective, self.config.trust_weight * priors)
            users *= is_active
            update_factors(items, self._blend_factors(users, priors, lengths) * is_active, by_item, objective)
            self.user_factors.copy_(users[: len(friends)])
            self.mean_user_factors.copy_(users.sum(0) / is_active.sum().clamp(min=1))
            self.fold_in.set_item_factors(items, objective)
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        priors, mask = self._average_friends(histories.friends), (histories.items > 0).float()
        factors = self.fold_in(histories.items, mask, self.config.trust_weight * priors)
        return self._blend_factors(factors, priors, mask.sum(1, keepdim=True))

    def get_item_embeddings(self) -> Tensor:
        return self.item_factors

    def _average_friends(self, friends: Tensor) -> Tensor:
        factors = nn.functional.embedding(friends, self.user_factors)
        counts = factors.abs().sum(2).sign().sum(1, keepdim=True)
        return torch.where(counts > 0, factors.sum(1) / counts.clamp(min=1), self.mean_user_factors)

    def _blend_factors(self, factors: Tensor, priors: Tensor, history_lengths: Tensor) -> Tensor:
        prior_count = self.config.friend_prior_count
        return factors + prior_count / (prior_count + history_lengths) * (priors - factors)

    def _pretrain_user_factors(self, data: Interactions, rng: np.random.Generator) -> Tensor:
        config, matrix = self.config, binarize_matrix(data.to_matrix())
        autoencoder = Autoencoder(data.shape[1], config.embedding_dim, config.autoencoder).to(self.device)
        autoencoder.pretrain_layers(matrix, rng)
        with torch.no_grad():
            return config.code_scale * autoencoder.encode_rows(SparseBatch.from_csr(matrix, self.device).l2_normalize())

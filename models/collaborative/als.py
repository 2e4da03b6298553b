"""Weighted matrix factorisation by alternating least squares (Hu, Koren and Volinsky 2008)."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.least_squares import FoldIn, create_implicit_objective, update_factors
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
    compute_mean_degree,
)
from nextpick.models.hyperparameters import Count, Dimension, NonNegative, Range, SearchSpace


class AlsConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 5
    patience: Count = 2
    embedding_dim: Dimension = 64
    l2_weight: NonNegative = 0.16  # times the mean degree

    search_space = SearchSpace(embedding_dim=[16, 32, 64, 128, 256], l2_weight=Range(0.01, 2, log=True))


class Als(HistoryModel):
    """An entry's confidence is its event weight. All positive ratings have the same confidence."""

    config = AlsConfig()
    item_factors: Tensor

    def __init__(self, data: Interactions, config: AlsConfig) -> None:
        super().__init__(data, config)
        self.has_ratings = data.has_ratings
        self.register_buffer("item_factors", 0.1 * torch.randn(data.shape[1], config.embedding_dim))
        self.fold_in = FoldIn(data.shape[1], config.embedding_dim, iteration_count=4)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        weights = np.ones_like(data.values) if self.has_ratings else data.values
        by_user, by_item = SparseMatrix.group_by_user(data, weights), SparseMatrix.group_by_item(data, weights)
        l2_weight = self.config.l2_weight * compute_mean_degree(data)
        objective = create_implicit_objective(data)._replace(l2_weight=l2_weight)
        user_factors = self.item_factors.new_zeros(data.shape[0], self.config.embedding_dim)
        while True:
            update_factors(user_factors, self.item_factors, by_user, objective)
            update_factors(self.item_factors, user_factors, by_item, objective)
            self.fold_in.set_item_factors(self.item_factors, objective)
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        weights = torch.ones_like(histories.values) if self.has_ratings else histories.values
        return self.fold_in(histories.items, weights)

    def get_item_embeddings(self) -> Tensor:
        return self.item_factors

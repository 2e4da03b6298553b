"""The base of ctr and cdl: weighted matrix factorisation in which an item is its text's embedding plus an offset."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.least_squares import FoldIn, create_implicit_objective, update_factors
from nextpick.models.common.sparse_matrix import SparseMatrix
from nextpick.models.hyperparameters import Dimension, Positive, Range, SearchSpace


class AnchoredConfig(HistoryConfig, frozen=True):
    embedding_dim: Dimension = 50
    init_std: Positive = 0.01  # lets items with the same text, or with none, diverge
    user_l2_scale: Positive = 1  # λ_u, as a multiple of the L2 weight that suits the dataset
    item_l2_scale: Positive = 1  # λ_v, likewise

    search_space = SearchSpace(
        embedding_dim=[25, 50, 100], user_l2_scale=Range(0.1, 10, log=True), item_l2_scale=Range(0.1, 10, log=True)
    )


class AnchoredFactorization(HistoryModel):
    """Minimises Σ C (R - u·v)² + λ_u ‖U‖² + λ_v Σ ‖v - anchor‖². An item with no entries equals its anchor."""

    config = AnchoredConfig()
    item_factors: Tensor

    def __init__(self, data: Interactions, config: AnchoredConfig) -> None:
        super().__init__(data, config)
        self.register_buffer("item_factors", torch.zeros(data.shape[1], config.embedding_dim))
        self.fold_in = FoldIn(data.shape[1], config.embedding_dim, iteration_count=4)

    @abstractmethod
    def iter_anchors(self, has_entries: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
        """Yield anchors [items, embedding_dim] for each epoch. They may learn from `item_factors[has_entries]`."""

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        ones, objective = np.ones_like(data.values), create_implicit_objective(data)
        by_user, by_item = SparseMatrix.group_by_user(data, ones), SparseMatrix.group_by_item(data, ones)
        user_objective = objective._replace(l2_weight=objective.l2_weight * self.config.user_l2_scale)
        item_objective = objective._replace(l2_weight=objective.l2_weight * self.config.item_l2_scale)
        has_entries = torch.from_numpy(by_item.row_lengths > 0).to(self.device)
        user_factors = self.item_factors.new_zeros(data.shape[0], self.config.embedding_dim)
        for anchors in self.iter_anchors(has_entries, rng):
            if not self.item_factors.any():
                self.item_factors.copy_(anchors + self.config.init_std * torch.randn_like(anchors))
            update_factors(user_factors, self.item_factors, by_user, user_objective)
            update_factors(self.item_factors, user_factors, by_item, item_objective, anchors)
            self.item_factors[1:] = torch.where(has_entries[:, None], self.item_factors, anchors)[1:]
            self.fold_in.set_item_factors(self.item_factors, user_objective)
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return self.fold_in(histories.items, torch.ones_like(histories.values))

    def get_item_embeddings(self) -> Tensor:
        return self.item_factors

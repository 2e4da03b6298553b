"""Additional stacked denoising autoencoders (Dong et al. 2017), whose codes are the factors of a factorisation."""

from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.autoencoder import Autoencoder, AutoencoderConfig, ReconstructionLoss
from nextpick.models.common.item_features import build_content_features
from nextpick.models.common.least_squares import Objective, create_implicit_objective
from nextpick.models.common.sparse_batch import SparseBatch
from nextpick.models.common.sparse_matrix import (
    binarize_matrix,
    find_nonempty_rows,
    make_row_batches,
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
from nextpick.models.optimizers import EpochRunner
from nextpick.utils.arrays import Ints


class AsdaeConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 10
    embedding_dim: Dimension = 64
    autoencoder: AutoencoderConfig = AutoencoderConfig(input_dropout=0.5)
    side_dropout: Rate = 0.3
    row_dropout: Rate = 0.15  # masking whole rows teaches the side features to suffice alone
    code_scale: Positive = 0.4
    reconstruction_weight: NonNegative = 0.3  # relative to an entry of the factorisation
    code_l2_scale: Positive = 0.3  # times the L2 weight that suits free factors
    learning_rate: LearningRate = 0.01

    search_space = SearchSpace(
        embedding_dim=[32, 64, 128],
        side_dropout=Range(0, 0.6),
        code_l2_scale=Range(0.03, 3, log=True),
        learning_rate=Range(0.002, 0.03, log=True),
    )


class SideFeatureAutoencoder(nn.Module):
    """Side features enter every hidden layer, and are reconstructed beside the row."""

    def __init__(self, column_count: int, side_feature_count: int, config: AsdaeConfig) -> None:
        super().__init__()
        self.config, hidden_dim = config, config.autoencoder.hidden_dim
        self._layer_dims = [hidden_dim, config.embedding_dim, hidden_dim]
        self.layers = Autoencoder(column_count, config.embedding_dim, config.autoencoder)
        side_weights = config.autoencoder.init_std * torch.randn(side_feature_count, sum(self._layer_dims))
        self.side_weights = nn.Parameter(side_weights)
        self.side_loss = ReconstructionLoss(hidden_dim, side_feature_count)
        self.runner = EpochRunner(config.learning_rate)

    def forward(self, projected_rows: Tensor, projected_side: Tensor) -> Tensor:
        """Return the factors, given `rows @ layers.input_weights` and `side_features @ side_weights`."""
        hidden_term, code_term, _ = projected_side.split(self._layer_dims, 1)
        hidden = self.layers.compute_hidden(projected_rows + hidden_term)
        return self.config.code_scale * (self.layers.encoder(hidden) + code_term)

    @torch.no_grad()
    def compute_factors(self, matrix: csr_array, features: csr_array) -> Tensor:
        device = self.side_weights.device
        rows, side = (SparseBatch.from_csr(each, device).l2_normalize() for each in (matrix, features))
        return self(rows @ self.layers.input_weights, side @ self.side_weights)

    def train_epochs(
        self, matrix: csr_array, features: csr_array, fixed: Tensor, objective: Objective, rng: np.random.Generator
    ) -> Iterator[None]:
        """Train against `fixed`, the factors of the other side, which the caller may change between epochs."""
        config, layers, dropout = self.config, self.layers, self.config.autoencoder.input_dropout

        def compute_loss(batch: Ints) -> Tensor:
            rows, side = (SparseBatch.from_csr(each[batch], fixed.device).l2_normalize() for each in (matrix, features))
            projected_side = side.drop_entries(config.side_dropout) @ self.side_weights
            factors = self(rows.drop_entries(dropout, config.row_dropout) @ layers.input_weights, projected_side)
            hidden = (layers.decoder(factors / config.code_scale) + projected_side[:, -self._layer_dims[-1] :]).tanh()
            reconstruction_loss = layers.reconstruction_loss(hidden, rows) + self.side_loss(hidden, side)
            scores = (factors.index_select(0, rows.rows) * fixed[rows.columns]).sum(1)
            unobserved_loss = (factors.T @ factors * (fixed.T @ fixed)).sum() - scores.square().sum()
            loss = (1 - scores).square().sum() + objective.unobserved_weight * unobserved_loss
            loss = loss + config.code_l2_scale * objective.l2_weight * factors.square().sum()
            return loss + config.reconstruction_weight * reconstruction_loss

        return self.runner.run_epochs(self, lambda: make_row_batches(matrix, rng), compute_loss)


class Asdae(HistoryModel):
    """One autoencoder reads a user's items and attributes, and the other reads an item's users and metadata."""

    config = AsdaeConfig()
    item_factors: Tensor

    def __init__(self, data: Interactions, config: AsdaeConfig) -> None:
        super().__init__(data, config)
        self._features = build_content_features(data.item_metadata)
        self.user_network = SideFeatureAutoencoder(data.shape[1], data.attribute_count, config)
        self.item_network = SideFeatureAutoencoder(data.shape[0], self._features.shape[1], config)
        self.register_buffer("item_factors", torch.zeros(data.shape[1], config.embedding_dim))

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        by_user, objective = binarize_matrix(data.to_matrix()), create_implicit_objective(data)
        by_item, (rows, columns) = by_user.T.tocsr(), data.attributes.nonzero()
        shape = data.shape[0], data.attribute_count
        attributes = csr_array((np.ones(len(rows)), (rows, data.attributes[rows, columns])), shape)
        # Each side trains against only those of the other side that have entries. The rest are new, not negatives.
        users, items = (self.item_factors.new_zeros(count, self.config.embedding_dim) for count in data.shape)
        active_users, active_items = find_nonempty_rows(by_user), find_nonempty_rows(by_item)
        user_epochs = self.user_network.train_epochs(by_user, attributes, items, objective, rng)
        item_epochs = self.item_network.train_epochs(by_item, self._features, users, objective, rng)
        while True:
            users[active_users] = self.user_network.compute_factors(by_user, attributes)[active_users]
            next(item_epochs)
            self.item_factors[1:] = self.item_network.compute_factors(by_item, self._features)[1:]
            items[active_items] = self.item_factors[active_items]
            next(user_epochs)
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        projected_items = _project_indices(histories.items, self.user_network.layers.input_weights)
        return self.user_network(
            projected_items, _project_indices(histories.attributes, self.user_network.side_weights)
        )

    def get_item_embeddings(self) -> Tensor:
        return self.item_factors


def _project_indices(indices: Tensor, weights: Tensor) -> Tensor:
    """Compute `SparseBatch.l2_normalize() @ weights` from padded `indices`, in a form that exports."""
    mask = (indices > 0).float()
    values = mask * mask.sum(1, keepdim=True).clamp(min=1).rsqrt()
    return (values[:, None] @ nn.functional.embedding(indices, weights))[:, 0]

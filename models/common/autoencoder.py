"""A stacked denoising autoencoder of sparse rows (Vincent et al. 2010)."""

from itertools import islice

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn

from nextpick.models.common.sparse_batch import SparseBatch
from nextpick.models.common.sparse_matrix import make_row_batches
from nextpick.models.hyperparameters import Count, Dimension, LearningRate, ModelConfig, Positive, Rate
from nextpick.models.optimizers import EpochRunner
from nextpick.utils.arrays import Ints


class AutoencoderConfig(ModelConfig, frozen=True):
    hidden_dim: Dimension = 128
    input_dropout: Rate = 0.3
    init_std: Positive = 0.1
    pretraining_learning_rate: LearningRate = 0.01
    pretraining_epochs: Count = 3  # for each layer


class ReconstructionLoss(nn.Module):
    """A linear output layer and its squared error, expanded algebraically so that the dense output is never built."""

    def __init__(self, hidden_dim: int, column_count: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.zeros(column_count, hidden_dim))

    def forward(self, hidden: Tensor, targets: SparseBatch) -> Tensor:
        """Return the squared error summed over every cell of `targets`, zeros included."""
        squared_outputs = ((hidden.T @ hidden) * (self.weights.T @ self.weights)).sum()
        return squared_outputs - 2 * (hidden * (targets @ self.weights)).sum() + targets.values.square().sum()


class Autoencoder(nn.Module):
    """Its layer sizes are column_count, hidden_dim, code_dim, hidden_dim, column_count. Input rows have unit norm."""

    def __init__(self, column_count: int, code_dim: int, config: AutoencoderConfig) -> None:
        super().__init__()
        self.config = config
        self.input_weights = nn.Parameter(config.init_std * torch.randn(column_count, config.hidden_dim))
        self.input_bias = nn.Parameter(torch.zeros(config.hidden_dim))
        self.encoder = nn.Linear(config.hidden_dim, code_dim)
        self.decoder = nn.Linear(code_dim, config.hidden_dim)
        self.reconstruction_loss = ReconstructionLoss(config.hidden_dim, column_count)

    def compute_hidden(self, projected: Tensor) -> Tensor:
        """Return the first hidden layer, where `projected` is `rows @ input_weights`."""
        return (projected + self.input_bias).tanh()

    def encode_rows(self, rows: SparseBatch) -> Tensor:
        return self.encoder(self.compute_hidden(rows @ self.input_weights))

    def pretrain_layers(self, matrix: csr_array, rng: np.random.Generator) -> None:
        """Train the outer layers to reconstruct the rows, and then the inner layers to reconstruct the hidden layer."""
        config, weights = self.config, self.input_weights

        def compute_outer_loss(batch: Ints) -> Tensor:
            rows = SparseBatch.from_csr(matrix[batch], weights.device).l2_normalize()
            noisy = self.compute_hidden(rows.drop_entries(config.input_dropout) @ weights)
            return self.reconstruction_loss(noisy, rows)

        def compute_inner_loss(batch: Ints) -> Tensor:
            rows = SparseBatch.from_csr(matrix[batch], weights.device).l2_normalize()
            with torch.no_grad():
                noisy = self.compute_hidden(rows.drop_entries(config.input_dropout) @ weights)
                clean = self.compute_hidden(rows @ weights)
            return (self.decoder(self.encoder(noisy)).tanh() - clean).square().sum()

        for compute_loss in compute_outer_loss, compute_inner_loss:
            runner = EpochRunner(config.pretraining_learning_rate)
            epochs = runner.run_epochs(self, lambda: make_row_batches(matrix, rng), compute_loss)
            list(islice(epochs, config.pretraining_epochs))

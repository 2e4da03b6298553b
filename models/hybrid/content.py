"""A network from an item's metadata to its embedding, trained on which items occur in the same histories."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.item_features import build_content_features
from nextpick.models.common.sparse_batch import SampledBatch, SparseBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
)
from nextpick.models.hyperparameters import Count, Dimension, LearningRate, Positive, Range, Rate, SearchSpace
from nextpick.models.optimizers import EpochRunner


class ContentConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 8
    patience: Count = 2
    embedding_dim: Dimension = 128
    init_std: Positive = 0.1
    input_dropout: Rate = 0.3
    negative_count: Count = 512
    logit_scale: Positive = 10.0  # a logit is a cosine similarity times this
    learning_rate: LearningRate = 0.01

    search_space = SearchSpace(
        embedding_dim=[32, 64, 128, 256],
        input_dropout=Range(0, 0.6),
        logit_scale=Range(4, 20),
        learning_rate=Range(0.002, 0.03, log=True),
    )


class Content(HistoryModel):
    """Reads only an item's metadata, so it embeds an item that has no interactions as well as any other."""

    config = ContentConfig()
    item_embeddings: Tensor

    def __init__(self, data: Interactions, config: ContentConfig) -> None:
        super().__init__(data, config)
        self._features, dim = build_content_features(data.item_metadata), config.embedding_dim
        self.input_weights = nn.Parameter(config.init_std * torch.randn(self._features.shape[1], dim))
        self.residual_block = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim, bias=False))
        self.runner = EpochRunner(config.learning_rate)
        self.register_buffer("item_embeddings", torch.zeros(data.shape[1], dim))

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        # Only items with entries are drawn as negatives, so that the network does not learn that new items are bad.
        active_items, columns = np.unique(np.append(0, data.items), return_inverse=True)
        config, shape = self.config, (data.shape[0], len(active_items))
        has_context = np.diff(data.starts)[data.users] > 1
        matrix = SparseMatrix(data.users[has_context], columns[1:][has_context], data.values[has_context], shape)

        def compute_loss(batch: SampledBatch) -> Tensor:
            """Classify each entry among the batch's items, given the mean of its user's other items."""
            features = SparseBatch.from_csr(self._features[active_items[batch.column_ids.cpu().numpy()]], self.device)
            embeddings = self._encode_items(features.drop_entries(config.input_dropout))
            targets = embeddings.index_select(0, batch.columns)
            sums = embeddings.new_zeros(batch.row_count, config.embedding_dim).index_add(0, batch.rows, targets)
            queries = config.logit_scale * normalize(sums.index_select(0, batch.rows) - targets)
            logits = torch.addmm(-batch.column_probabilities.log(), queries, embeddings.T)
            return (logits.exp_().sum(1).log() - (queries * targets).sum(1)).mean()

        make_batches = partial(matrix.make_batches, rng, self.device, config.negative_count)
        for _ in self.runner.run_epochs(self, make_batches, compute_loss):
            with torch.no_grad():
                self.item_embeddings[1:] = self._encode_items(SparseBatch.from_csr(self._features[1:], self.device))
            yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return normalize(nn.functional.embedding(histories.items, self.item_embeddings).sum(1))

    def get_item_embeddings(self) -> Tensor:
        return self.item_embeddings

    def _encode_items(self, features: SparseBatch) -> Tensor:
        projected = features @ self.input_weights
        return normalize(projected + self.residual_block(projected))

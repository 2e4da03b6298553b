"""Collaborative deep learning (Wang, Wang and Yeung 2015): an item is the code of its words plus an offset."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.models.common.anchored_factorization import AnchoredConfig, AnchoredFactorization
from nextpick.models.common.autoencoder import Autoencoder, AutoencoderConfig
from nextpick.models.common.item_features import compute_tf_idf, count_words
from nextpick.models.common.sparse_batch import SparseBatch
from nextpick.models.common.sparse_matrix import (
    find_nonempty_rows,
    make_row_batches,
)
from nextpick.models.hyperparameters import LearningRate, NonNegative, Positive, Range, SearchSpace
from nextpick.models.optimizers import EpochRunner
from nextpick.utils.arrays import Ints


class CdlConfig(AnchoredConfig, frozen=True):
    user_l2_scale: Positive = 0.02
    item_l2_scale: Positive = 40
    autoencoder: AutoencoderConfig = AutoencoderConfig(hidden_dim=200)
    code_scale: Positive = 0.1  # factors are much smaller than the values at which a layer learns well
    reconstruction_weight: NonNegative = 1.0  # λ_n / λ_v
    autoencoder_l2_weight: NonNegative = 1e-4  # λ_w / λ_v
    learning_rate: LearningRate = 0.003

    search_space = SearchSpace(
        embedding_dim=[25, 50, 100],
        user_l2_scale=Range(0.002, 0.2, log=True),
        item_l2_scale=Range(4, 400, log=True),
        learning_rate=Range(0.0005, 0.01, log=True),
    )


class Cdl(AnchoredFactorization):
    """After each update of the factors, the autoencoder trains one epoch to reconstruct the words and fit the items."""

    config = CdlConfig()

    def __init__(self, data: Interactions, config: CdlConfig) -> None:
        super().__init__(data, config)
        self._tf_idf = compute_tf_idf(count_words(data.item_metadata))
        self._documents = find_nonempty_rows(self._tf_idf)
        self.autoencoder = Autoencoder(self._tf_idf.shape[1], config.embedding_dim, config.autoencoder)
        self.runner = EpochRunner(config.learning_rate)

    def iter_anchors(self, has_entries: Tensor, rng: np.random.Generator) -> Iterator[Tensor]:
        config, autoencoder = self.config, self.autoencoder

        def compute_loss(batch: Ints) -> Tensor:
            """Use sums, and the batch's fraction of the L2 penalty, so that an epoch adds up to the whole objective."""
            words = SparseBatch.from_csr(self._tf_idf[batch], self.device)
            codes = autoencoder.encode_rows(words.drop_entries(config.autoencoder.input_dropout))
            offsets = (self.item_factors[batch] - config.code_scale * codes)[has_entries[batch]]
            squared_norm = torch.stack([weights.square().sum() for weights in autoencoder.parameters()]).sum()
            penalty = config.autoencoder_l2_weight * len(batch) / len(self._documents) * squared_norm
            reconstruction_loss = autoencoder.reconstruction_loss(autoencoder.decoder(codes).tanh(), words)
            return offsets.square().sum() + config.reconstruction_weight * reconstruction_loss + penalty

        if not self.item_factors.any():
            autoencoder.pretrain_layers(self._tf_idf, rng)
            yield self._compute_anchors()
        for _ in self.runner.run_epochs(autoencoder, lambda: make_row_batches(self._tf_idf, rng), compute_loss):
            yield self._compute_anchors()

    @torch.no_grad()
    def _compute_anchors(self) -> Tensor:
        """An item that has no text gets zeros, which leaves it to plain factorisation."""
        anchors = torch.zeros_like(self.item_factors)
        words = SparseBatch.from_csr(self._tf_idf[self._documents], self.device)
        anchors[self._documents] = self.config.code_scale * self.autoencoder.encode_rows(words)
        return anchors

"""Autoencoder-based collaborative filtering (Ouyang, Liu, Rong and Xiong 2014)."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.models.common.rating_softmax import LevelWeights, RatingSoftmaxConfig, RatingSoftmaxModel
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
)
from nextpick.models.hyperparameters import Count, Decay, LearningRate, NonNegative, Range, Rate, SearchSpace
from nextpick.models.optimizers import EpochRunner


class AcfConfig(RatingSoftmaxConfig, frozen=True):
    default_epochs: Count = 10
    pretraining_epochs: Count = 6
    pretraining_learning_rate: LearningRate = 0.01
    learning_rate: LearningRate = 0.005
    lr_decay: Decay = 0.9
    target_rate: Rate = 0.3  # the fraction of the ratings that are predicted from the rest
    encoder_l2_weight: NonNegative = 8.0
    decoder_l2_weight: NonNegative = 8.0

    search_space = SearchSpace(
        hidden_dim=[16, 32, 64, 128],
        learning_rate=Range(0.001, 0.02, log=True),
        target_rate=Range(0.1, 0.6),
        encoder_l2_weight=Range(1, 50, log=True),
        decoder_l2_weight=Range(1, 50, log=True),
    )


class Acf(RatingSoftmaxModel):
    """It is pretrained as a restricted Boltzmann machine, and then, with untied weights, classifies each rating."""

    config = AcfConfig()

    def __init__(self, data: Interactions, config: AcfConfig) -> None:
        super().__init__(data, config)
        self.decoder = LevelWeights(data.shape[1], len(self.levels), config)
        self.pretraining_runner = EpochRunner(config.pretraining_learning_rate, decay=1)
        self.runner = EpochRunner(config.learning_rate, config.lr_decay)

    def get_decoder(self) -> LevelWeights:
        return self.decoder

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        self._initialize_biases(data)
        make_batches = partial(SparseMatrix.group_by_user(data).make_batches, rng, self.device)
        if not self.pretraining_runner.epoch_count:
            pretraining = self.pretraining_runner.run_epochs(self, make_batches, self._compute_contrastive_loss)
            list(islice(pretraining, self.config.pretraining_epochs))
            self.decoder.load_state_dict(self.encoder.state_dict())
        return self.runner.run_epochs(self, make_batches, self._compute_loss)

    def _compute_loss(self, batch: SampledBatch) -> Tensor:
        encoder, encoder_penalty = self.encoder.gather_batch(batch)
        decoder, decoder_penalty = self.decoder.gather_batch(batch)
        config, levels = self.config, self._find_levels(batch.values)
        input_mask = batch.sample_mask(1 - config.target_rate)
        hidden = self._encode_batch(batch, encoder, levels, input_mask / (1 - config.target_rate)).tanh()
        losses = nn.functional.cross_entropy(self._decode_batch(batch, decoder, hidden), levels, reduction="none")
        # Only the masked ratings count, because copying the others would predict nothing.
        loss = losses @ (1 - input_mask) / config.target_rate
        return loss + config.encoder_l2_weight * encoder_penalty + config.decoder_l2_weight * decoder_penalty

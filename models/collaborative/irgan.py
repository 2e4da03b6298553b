"""IRGAN (Wang et al. 2017): a generator of items learns to fool a discriminator that sees the real interactions."""

from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.models.common.sparse_matrix import (
    SparseMatrix,
    compute_mean_degree,
)
from nextpick.models.hyperparameters import (
    Count,
    Decay,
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
    create_embeddings,
    gather_rows,
    pool_embeddings,
)
from nextpick.models.optimizers import Adam, EpochRunner

MASKED_LOGIT = -50.0


class IrganConfig(HistoryConfig, frozen=True):
    default_epochs: Count = 10
    patience: Count = 10
    is_adversarial: bool = True  # if false, the model is only its pairwise pretraining
    embedding_dim: Dimension = 32
    negative_count: Count = 256  # sampled items that a batch adds to its own, to represent the catalogue
    target_rate: Rate = 0.5  # the fraction of the entries that are predicted from the rest
    samples_per_positive: Count = 2
    # Pairwise pretraining already gives log odds. At the paper's 0.2, the generator collapses onto a few items.
    temperature: Positive = 1.0
    positive_proposal_rate: Rate = 0.2  # the fraction of REINFORCE's samples that are real interactions
    pretraining_epochs: Count = 15
    pretraining_learning_rate: LearningRate = 0.03
    pretraining_lr_decay: Decay = 0.88
    # The generator must learn far more slowly than the discriminator, or the two oscillate.
    learning_rate: LearningRate = 0.002
    discriminator_learning_rate: LearningRate = 0.05
    lr_decay: Decay = 0.95
    # Each L2 weight is multiplied by the mean degree.
    pretraining_l2_weight: NonNegative = 0.012
    generator_l2_weight: NonNegative = 0.008
    discriminator_l2_weight: NonNegative = 0.006

    search_space = SearchSpace(
        embedding_dim=[16, 32, 64, 128],
        pretraining_learning_rate=Range(0.005, 0.1, log=True),
        pretraining_l2_weight=Range(0.001, 0.1, log=True),
        learning_rate=Range(0.0003, 0.01, log=True),
    )


class PooledFactorization(nn.Module):
    """Scores b_i + u·v_i, where u is pooled from the user's history."""

    def __init__(self, item_count: int, dim: int) -> None:
        super().__init__()
        self.input_embeddings = create_embeddings(item_count, dim)
        self.item_embeddings = create_embeddings(item_count, dim + 1)

    def forward(self, batch: SampledBatch, input_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores [rows, columns] given the entries in `input_mask`, and the L2 penalty."""
        inputs = gather_rows(self.input_embeddings, batch.column_ids)
        items = gather_rows(self.item_embeddings, batch.column_ids)
        scores = append_ones(batch.pool_embeddings(inputs, input_mask)) @ items.T
        return scores, batch.compute_l2_penalty(inputs) + batch.compute_l2_penalty(items[:, :-1])


class Irgan(HistoryModel):
    """The generator serves. It is pretrained by pairwise ranking, and the pretraining counts as the first epoch."""

    config = IrganConfig()

    def __init__(self, data: Interactions, config: IrganConfig) -> None:
        super().__init__(data, config)
        self.generator = PooledFactorization(data.shape[1], config.embedding_dim)
        self.discriminator = PooledFactorization(data.shape[1], config.embedding_dim)
        self.pretraining_runner = EpochRunner(config.pretraining_learning_rate, config.pretraining_lr_decay)
        self.runner = EpochRunner(config.learning_rate, config.lr_decay)

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        config, matrix, mean_degree = self.config, SparseMatrix.group_by_user(data), compute_mean_degree(data)
        make_batches = partial(matrix.make_batches, rng, self.device, config.negative_count)
        pairwise_loss = partial(self._compute_pairwise_loss, mean_degree=mean_degree)
        pretraining = self.pretraining_runner.run_epochs(self.generator, make_batches, pairwise_loss)
        if not self.pretraining_runner.epoch_count:
            self.generator.item_embeddings.data[:, -1] = matrix.compute_log_odds(1)
            list(islice(pretraining, config.pretraining_epochs))
            self.discriminator.input_embeddings.data.copy_(self.generator.input_embeddings)
            yield
        elif not config.is_adversarial:
            yield from pretraining
        if config.is_adversarial:
            optimizer = Adam(self.discriminator.parameters())
            step = partial(self._run_adversarial_step, optimizer=optimizer, mean_degree=mean_degree)
            yield from self.runner.run_epochs(self.generator, make_batches, step)

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        return append_ones(pool_embeddings(self.generator.input_embeddings, histories.items))

    def get_item_embeddings(self) -> Tensor:
        return self.generator.item_embeddings

    def _compute_pairwise_loss(self, batch: SampledBatch, mean_degree: float) -> Tensor:
        input_mask, rows, positives = batch.sample_targets(self.config.target_rate)
        scores, penalty = self.generator(batch, input_mask)
        negatives = batch.sample_negatives(len(rows), count := self.config.samples_per_positive)
        positive_scores, negative_scores = scores[rows, torch.cat([positives, negatives], 1)].split([1, count], 1)
        loss = (softplus(negative_scores - positive_scores) * batch.is_unobserved(rows, negatives)).sum() / count
        return loss + self.config.pretraining_l2_weight * mean_degree * penalty

    def _run_adversarial_step(self, batch: SampledBatch, optimizer: Adam, mean_degree: float) -> Tensor:
        """Update the discriminator once with `optimizer`, and return the generator's loss."""
        config = self.config
        input_mask, rows, positives = batch.sample_targets(config.target_rate)
        scores, penalty = self.generator(batch, input_mask)
        offsets = batch.to_dense(MASKED_LOGIT * input_mask).sub_(batch.column_probabilities.log())
        log_policy = (scores / config.temperature + offsets).log_softmax(1)
        policy = log_policy.detach().exp()
        generated = sample_columns(policy, rows, 1 + config.samples_per_positive)

        logits, critic_penalty = self.discriminator(batch, input_mask)
        real_logits, fake_logits = logits[rows, torch.cat([positives, generated[:, :1]], 1)].unbind(1)
        loss = (softplus(-real_logits) + softplus(fake_logits)).sum()
        learning_rate = self.runner.learning_rate * config.discriminator_learning_rate / config.learning_rate
        optimizer.minimize_loss(loss + config.discriminator_l2_weight * mean_degree * critic_penalty, learning_rate)

        # REINFORCE. Some samples are positives, which the policy may seldom draw; importance weights correct for that.
        is_positive = torch.rand_like(real_logits[:, None]) < config.positive_proposal_rate
        samples = torch.where(is_positive, positives, generated[:, 1:])
        empirical = batch.to_dense(1 - input_mask)[rows, samples] / batch.sum_by_row(1 - input_mask)[rows[:, 0]]
        probabilities, rewards = policy[rows, samples], 2 * logits.detach().sigmoid() - 1
        advantages = rewards[rows, samples] - (policy * rewards).sum(1)[rows]
        proposal = probabilities.lerp(empirical, config.positive_proposal_rate).clamp(min=1e-12)
        loss = -(advantages * probabilities / proposal * log_policy[rows, samples]).sum() / config.samples_per_positive
        return loss + config.generator_l2_weight * mean_degree * penalty


def sample_columns(probabilities: Tensor, rows: Tensor, count: int) -> Tensor:
    """For each of `rows` [any, 1], draw `count` columns from that row of `probabilities` [batch, columns].

    All rows are searched as one cumulative sum, because rows differ in how many draws they need.
    """
    width, cumulative = probabilities.shape[1], probabilities.flatten().cumsum(0, dtype=torch.float64)
    draws = cumulative[(rows + 1) * width - 1] - torch.rand(len(rows), count, device=cumulative.device)
    return (torch.searchsorted(cumulative, draws) - rows * width).clamp(0, width - 1)

"""Trains a sequence network: at a constant learning rate while validation improves, and then annealing to zero."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from math import inf

import numpy as np
import torch

from nextpick.models.early_stopping import train_with_early_stopping
from nextpick.models.hyperparameters import (
    Count,
    Fraction,
    LearningRate,
    ModelConfig,
    NonNegative,
    Positive,
    Range,
    SearchSpace,
)
from nextpick.models.sequential import loss
from nextpick.models.sequential.network import SequenceNetwork
from nextpick.models.sequential.shards import iter_shuffled_shards
from nextpick.models.sequential.step import TrainingStep
from nextpick.models.sequential.validation import evaluate_network
from nextpick.models.sequential.windows import SessionWindows
from nextpick.sessions.session import MAX_SESSION_EVENTS
from nextpick.utils.arrays import Ints
from nextpick.utils.progress import ProgressCallback

# oneDNN caches a kernel for each shape. Every batch has another shape, so the default capacity of 1,024 costs 700 MB.
for _variable in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
    os.environ.setdefault(_variable, "64")


class ScheduleConfig(ModelConfig, frozen=True):
    encoder_learning_rate: LearningRate
    patience: Count
    min_gain: NonNegative  # as a fraction of the best validation NDCG
    annealing_epochs: Count


class SequenceTrainerConfig(ModelConfig, frozen=True):
    # Short epochs are noisy and cheap, so they get more patience and more annealing.
    small_dataset: ScheduleConfig = ScheduleConfig(0.004, patience=2, min_gain=0.01, annealing_epochs=3)
    # Annealing makes up for what further long epochs would add.
    large_dataset: ScheduleConfig = ScheduleConfig(0.002, patience=1, min_gain=0.02, annealing_epochs=2)
    # A batch of long sessions holds few users, so its gradient is noisy, and annealing gains more than a constant rate.
    long_sessions: ScheduleConfig = ScheduleConfig(0.004, patience=1, min_gain=0.15, annealing_epochs=3)
    large_dataset_events: Count = 400_000
    embedding_learning_rate: LearningRate = 0.007
    incremental_lr_scale: Positive = 0.5
    fine_tuning_lr_scale: Positive = 0.15
    max_epochs: Count = 30
    min_steps_per_epoch: Count = 100  # a small dataset gets smaller batches, and is then repeated, to reach this
    min_batch_size: Count = 32  # in cases
    max_batch_size: Count = 1024
    negative_count: Count = 2048
    popularity_power: Fraction = 0.5
    untrained_norm_scale: Positive = 0.2
    # With more events per item there is less to overfit, so dropout falls with the square root of their number.
    full_dropout_events_per_item: Positive = 50

    search_space = SearchSpace(embedding_learning_rate=Range(0.002, 0.03, log=True), popularity_power=Range(0, 1))


class SequenceTrainer:
    """Holds the optimizer state of one network across `fit` or `fit_incrementally`, and `fine_tune`."""

    config = SequenceTrainerConfig()

    def __init__(
        self,
        network: SequenceNetwork,
        item_counts: Ints,
        seed: int,
        on_progress: ProgressCallback,
        inherited_item_count: int = 0,
        config: SequenceTrainerConfig | None = None,
        mean_session_length: float = 1,
    ) -> None:
        """`item_counts` are each item's training events. A warm start trained the first `inherited_item_count` rows."""
        self.config = config = config or self.config
        self._network, self._rng, self._on_progress = network, np.random.default_rng(seed), on_progress
        self._sampler = loss.NegativeSampler(item_counts, config.popularity_power, config.negative_count)
        self._is_untrained = (item_counts == 0) & (np.arange(len(item_counts)) >= inherited_item_count)
        events_per_item = max(1, int(item_counts.sum())) / max(1, int(np.count_nonzero(item_counts)))
        self.dropout_scale = min(1, (config.full_dropout_events_per_item / events_per_item) ** 0.5)
        is_large = item_counts.sum() > config.large_dataset_events
        large_schedule = config.long_sessions if mean_session_length > MAX_SESSION_EVENTS else config.large_dataset
        self._schedule = large_schedule if is_large else config.small_dataset
        self._step = TrainingStep(network, self.dropout_scale)

    def fit(self, shards: Sequence[SessionWindows], validation_windows: SessionWindows) -> None:
        """Train a new network on all sessions of `shards`."""
        schedule, min_step_count = self._schedule, self.config.min_steps_per_epoch
        train_epoch = partial(self._train_epoch, shards, _select_all_sessions, min_step_count=min_step_count)
        self._train_until_plateau(validation_windows, train_epoch, 1, schedule.patience, schedule.min_gain)
        for epoch, scales in enumerate(pairwise(np.linspace(1, 0, schedule.annealing_epochs + 1).tolist()), 1):
            train_epoch(f"annealing {epoch}", *scales)

    def fit_incrementally(self, shards: Sequence[SessionWindows], validation_windows: SessionWindows) -> None:
        """Train a warm-started network on the new sessions of `shards`, and on as many old ones."""
        if not any(len(windows.split_sessions_by_age()[0]) for windows in shards):
            return

        def select_sessions(windows: SessionWindows) -> Ints:
            new_sessions, old_sessions = windows.split_sessions_by_age()
            replayed = self._rng.permutation(old_sessions)[: len(new_sessions)]  # against forgetting
            return np.concatenate([new_sessions, replayed])

        train_epoch = partial(self._train_epoch, shards, select_sessions)
        lr_scale, min_gain = self.config.incremental_lr_scale, self.config.small_dataset.min_gain
        initial_ndcg = evaluate_network(self._network, validation_windows)
        self._train_until_plateau(validation_windows, train_epoch, lr_scale, 1, min_gain, initial_ndcg)
        train_epoch("annealing", lr_scale, 0)

    def fine_tune(self, windows: SessionWindows) -> None:
        """Train one epoch on the held-out `windows`. They are the newest, so it helps that they are trained last."""
        # Shrinking an untrained embedding keeps its direction, but lets a few steps rotate it.
        self._network.item_embeddings[torch.from_numpy(self._is_untrained)] *= self.config.untrained_norm_scale
        stage, lr_scale = "fine-tuning on the newest sessions", self.config.fine_tuning_lr_scale
        self._train_epoch([windows], _select_all_sessions, stage, lr_scale, 0)

    def train_batches(
        self, stage: str, windows: SessionWindows, batches: Sequence[Ints], start_scale: float, end_scale: float
    ) -> None:
        """Train on `batches` while the factor on the learning rates moves from `start_scale` to `end_scale`."""
        self._network.train()
        # While the learning rate stays high, its noise dominates that of sampling fewer negatives.
        negative_count = self.config.negative_count // (2 if start_scale == end_scale else 1)
        for step, window_indices in enumerate(batches):
            lr_scale = start_scale + (end_scale - start_scale) * step / len(batches)
            rates = lr_scale * self._schedule.encoder_learning_rate, lr_scale * self.config.embedding_learning_rate
            negatives, log_weights = self._sampler.sample_items(self._rng, negative_count)
            self._step.train_batch(windows.get_batch(window_indices), negatives, log_weights, rates)
            self._on_progress(stage, (step + 1) / len(batches))
        self._network.eval()

    def _train_until_plateau(
        self,
        validation_windows: SessionWindows,
        train_epoch: Callable[[str, float, float], None],
        lr_scale: float,
        patience: int,
        min_gain: float,
        initial_ndcg: float = -inf,
    ) -> None:
        def run_epochs() -> Iterator[None]:
            for epoch in range(1, self.config.max_epochs + 1):
                train_epoch(f"epoch {epoch}", lr_scale, lr_scale)
                yield

        evaluate = partial(evaluate_network, self._network, validation_windows)
        min_gain /= 1 + min_gain  # from a fraction of the best score to a fraction of the new score
        train_with_early_stopping(self._network, run_epochs(), evaluate, patience, min_gain, initial_ndcg)

    def _train_epoch(
        self,
        shards: Sequence[SessionWindows],
        select_sessions: Callable[[SessionWindows], Ints],
        stage: str,
        start_scale: float,
        end_scale: float,
        min_step_count: int = 1,
    ) -> None:
        """Train on the selected sessions of each shard, as many times as it takes to reach `min_step_count`."""
        config, scales = self.config, pairwise(np.linspace(start_scale, end_scale, len(shards) + 1).tolist())
        for shard_stage, shard in iter_shuffled_shards(stage, shards, self._rng):
            shard_scales, session_indices = next(scales), select_sessions(shard)
            if not len(session_indices):
                continue
            windows = shard.draw_disjoint_windows(session_indices, self._rng)
            batch_size = len(shards) * windows.case_counts.sum() // config.min_steps_per_epoch
            batch_size, batches = np.clip(batch_size, config.min_batch_size, config.max_batch_size), list[Ints]()
            while len(shards) * len(batches) < min_step_count:
                batches += windows.make_batches(np.arange(len(windows)), batch_size, self._rng)
            self.train_batches(shard_stage, windows, batches, *shard_scales)


def _select_all_sessions(windows: SessionWindows) -> Ints:
    return np.unique(windows.session_indices)

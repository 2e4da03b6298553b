"""Trains a `SessionModel` to predict each next item, with a sampled softmax loss and early stopping."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from nextpick.models.early_stopping import train_with_early_stopping
from nextpick.models.layers import require_finite
from nextpick.models.sequential.loss import NegativeSampler
from nextpick.models.sequential.shards import iter_shuffled_shards
from nextpick.models.sequential.windows import SessionWindows, WindowBatch
from nextpick.models.session.model import SessionBatch, SessionModel
from nextpick.releases.manifest import DEFAULT_COUNT
from nextpick.utils.arrays import Ints
from nextpick.utils.progress import ProgressCallback
from nextpick.utils.ranking import compute_ndcg

POPULARITY_POWER = 0.5  # negatives are drawn in proportion to their event counts to this power
MIN_STEPS_PER_EPOCH, MIN_BATCH_SIZE = 100, 32
MIN_NDCG_GAIN = 0.005  # relative
ANNEALING_LR_SCALE = 0.3
VALIDATION_CASE_COUNT = 8192
MAX_SCORES_PER_BATCH = 1 << 22


class SessionTrainer:
    """Holds the optimizer state of one model across `fit` and `fine_tune`."""

    def __init__(self, model: SessionModel, item_counts: Ints, seed: int, on_progress: ProgressCallback) -> None:
        """`item_counts` are the training events of each item index."""
        self._model, self._config, self._on_progress = model, model.config, on_progress
        self._sampler = NegativeSampler(item_counts, POPULARITY_POWER, model.config.negative_count)
        self._optimizer = torch.optim.Adam(model.parameters(), fused=True)
        self._rng = np.random.default_rng(seed)

    def fit(self, shards: Sequence[SessionWindows], validation_windows: SessionWindows) -> float:
        """Train while validation improves and then for one slower epoch. Return the validation NDCG."""

        def run_epochs() -> Iterator[None]:
            for epoch in range(1, self._config.max_epochs + 1):
                self._train_epoch(f"epoch {epoch}", shards, 1)
                yield

        def evaluate() -> float:
            return self._compute_ndcg(validation_windows)

        train_with_early_stopping(self._model, run_epochs(), evaluate, self._config.patience, MIN_NDCG_GAIN)
        self._train_epoch("annealing", shards, ANNEALING_LR_SCALE)
        return evaluate()

    def fine_tune(self, windows: SessionWindows) -> None:
        """Train one epoch on the held-out `windows`, which are the newest."""
        self._train_epoch("fine-tuning on the newest sessions", [windows], self._config.fine_tuning_lr_scale)

    def _train_epoch(self, stage: str, shards: Sequence[SessionWindows], lr_scale: float) -> None:
        for shard_stage, windows in iter_shuffled_shards(stage, shards, self._rng):
            self._train_shard(shard_stage, windows, lr_scale)

    def _train_shard(self, stage: str, windows: SessionWindows, lr_scale: float) -> None:
        batch_size = max(MIN_BATCH_SIZE, int(windows.case_counts.sum()) // MIN_STEPS_PER_EPOCH)
        batches = windows.make_batches(np.arange(len(windows)), min(batch_size, self._config.batch_size), self._rng)
        self._optimizer.param_groups[0]["lr"] = lr_scale * self._config.learning_rate
        self._model.train()
        for step, window_indices in enumerate(batches, 1):
            self._optimizer.zero_grad()
            self._compute_loss(windows.get_batch(window_indices)).backward()
            self._optimizer.step()
            self._on_progress(stage, step / len(batches))
        self._model.eval()
        require_finite(*self._model.parameters())

    def _compute_loss(self, batch: WindowBatch) -> Tensor:
        queries, targets = encode_cases(self._model, batch), self._to_tensor(batch.targets)
        sample = self._sampler.sample_items(self._rng, self._config.negative_count)
        negatives, log_weights = self._to_tensor(sample[0]), self._to_tensor(sample[1])
        embeddings = self._model.get_item_embeddings().index_select(0, torch.cat([targets, negatives]))
        target_embeddings, negative_embeddings = embeddings.split([len(targets), len(negatives)])
        negative_logits = torch.nn.functional.linear(queries, negative_embeddings, log_weights)
        negative_logits = negative_logits.masked_fill(targets[:, None] == negatives, -torch.inf)
        logits = torch.cat([(queries * target_embeddings).sum(1, keepdim=True), negative_logits], 1)
        return torch.nn.functional.cross_entropy(logits, torch.zeros_like(targets))

    @torch.no_grad()
    def _compute_ndcg(self, windows: SessionWindows) -> float:
        """Return the NDCG of the next item, on the same sample of `windows` at every call."""
        embeddings, rng = self._model.get_item_embeddings(), np.random.default_rng(0)
        sample = np.flatnonzero(rng.random(len(windows)) < VALIDATION_CASE_COUNT / int(windows.case_counts.sum()))
        batch_size = min(self._config.batch_size, max(1, MAX_SCORES_PER_BATCH // len(embeddings)))
        hits = []
        for batch in map(windows.get_batch, windows.make_batches(sample, batch_size, rng)):
            require_finite(queries := encode_cases(self._model, batch))
            top_items = 1 + (queries @ embeddings[1:].T).topk(min(DEFAULT_COUNT, len(embeddings) - 1)).indices
            hits.append(top_items.cpu().numpy() == batch.targets[:, None])
        is_hit = np.concatenate(hits)
        return float(compute_ndcg(is_hit, np.ones(len(is_hit), np.int64)).mean())

    def _to_tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._model.device)


def encode_cases(model: SessionModel, batch: WindowBatch) -> Tensor:
    """Return the queries [cases, dim] that predict `batch.targets`."""
    inputs, is_case = (torch.from_numpy(values).to(model.device) for values in (batch.inputs, batch.is_case))
    return model.encode_sessions(SessionBatch.from_inputs(inputs))[is_case]

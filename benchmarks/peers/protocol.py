"""What every peer does: select hyperparameters and an epoch count on validation data, then fit on all the data.

It must also run on Python 3.11, for RecBole.
"""

import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

INPUT_FILE, OUTPUT_FILE = "interactions.npz", "result.json"  # in the working directory
VALIDATION_FRACTION = 0.1
LIST_LENGTH = 20


class PeerModel(NamedTuple):
    fit: Callable[[Callable[[], bool]], None]  # after each epoch, it stops if its argument returns True
    compute_scores: Callable[[], np.ndarray]  # [users, items]


class Trial(NamedTuple):
    hyperparameters: dict
    ndcg: float
    epoch_count: int


def run_protocol(
    create_model: Callable[[csr_matrix, dict, int], PeerModel],
    grid: Sequence[dict],
    max_epochs: int,
    patience: int,
    validation_interval: int = 1,
) -> None:
    """`create_model` takes the interactions, the hyperparameters and the epoch count. It is not timed."""
    users, items = np.load(INPUT_FILE).values()

    def build_matrix(mask: np.ndarray) -> csr_matrix:
        ones = np.ones(mask.sum(), np.float32)
        return csr_matrix((ones, (users[mask], items[mask])), (users.max() + 1, items.max() + 1))

    is_validation = np.random.default_rng(0).random(len(users)) < VALIDATION_FRACTION
    train, validation, interactions = map(build_matrix, (~is_validation, is_validation, np.ones_like(is_validation)))

    def run_trial(hyperparameters: dict) -> Trial:
        model, ndcgs = create_model(train, hyperparameters, max_epochs), []

        def should_stop() -> bool:
            is_due = (len(ndcgs) + 1) % validation_interval == 0
            ndcgs.append(_compute_ndcg(_rank_items(model.compute_scores(), train), validation) if is_due else 0)
            return len(ndcgs) - 1 - np.argmax(ndcgs) >= patience

        model.fit(should_stop)
        print(trial := Trial(hyperparameters, max(ndcgs), 1 + int(np.argmax(ndcgs))), file=sys.stderr)
        return trial

    best = max(map(run_trial, grid), key=lambda trial: (trial.ndcg, trial.epoch_count))
    model = create_model(interactions, best.hyperparameters, best.epoch_count)
    start_time = time.process_time()
    model.fit(lambda: False)
    output = {
        "cpu_seconds": time.process_time() - start_time,
        "hyperparameters": best.hyperparameters | {"epochs": best.epoch_count},
        "lists": _rank_items(model.compute_scores(), interactions).tolist(),
    }
    Path(OUTPUT_FILE).write_text(json.dumps(output))


def _rank_items(scores: np.ndarray, excluded: csr_matrix) -> np.ndarray:
    return np.where(excluded.toarray(), np.inf, -scores).argsort(axis=1)[:, :LIST_LENGTH]


def _compute_ndcg(lists: np.ndarray, targets: csr_matrix) -> float:
    """A peer's environment has no nextpick, whose implementation this repeats."""
    discounts, target_counts = 1 / np.log2(np.arange(2, LIST_LENGTH + 2)), targets.getnnz(axis=1)
    dcg = np.take_along_axis(targets.toarray(), lists, 1) @ discounts
    return float((dcg / discounts.cumsum()[target_counts.clip(1, LIST_LENGTH) - 1])[target_counts > 0].mean())

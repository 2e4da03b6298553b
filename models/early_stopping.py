"""The early-stopping loop that every model trains with."""

from collections.abc import Callable, Iterable
from math import inf

from torch import Tensor, nn

from nextpick.models.spilling import copy_to_disk


def train_with_early_stopping(
    model: nn.Module,
    epochs: Iterable[None],
    evaluate: Callable[[], float],
    patience: int,
    min_gain: float,
    best_score: float = -inf,
) -> float:
    """Advance `epochs`, each of which trains `model`, then restore the best weights and return their score.

    Training stops after `patience` consecutive epochs that beat the best score by at most `min_gain`, as a fraction
    of the new score. Higher scores are better. Pass the initial weights' `best_score` to let them compete too.
    """
    best_weights, stalled_epochs = _copy_weights(model) if best_score > -inf else {}, 0
    for _ in epochs:
        score = evaluate()
        stalled_epochs = 0 if score - min_gain * abs(score) > best_score else stalled_epochs + 1
        if score >= best_score:
            best_score, best_weights = score, _copy_weights(model)
        if stalled_epochs == patience:
            break
    model.load_state_dict(best_weights)
    return best_score


def _copy_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: copy_to_disk(weights) for name, weights in model.state_dict().items()}

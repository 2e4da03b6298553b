"""The online ranker's scoring function: a linear layer beside one hidden layer, trained by softmax with Adam."""

import numpy as np

from nextpick.serving.online import features
from nextpick.serving.online.features import FEATURE_COUNT, Candidates
from nextpick.utils.arrays import Floats, Ints

HIDDEN_SIZE = 31  # with the linear layer, 32 outputs of one matrix product
LEARNING_RATE = 0.02
BETA1, BETA2, EPSILON = 0.9, 0.99, 1e-6
AVERAGING_RATE = 0.05  # lists are scored with a running average of the weights, which is less noisy
INIT_STD = 0.5
PADDING_SCORE = np.float32(-1e30)
# Before any training, the ranker is a plain blend of the release and the counts.
INITIAL_LINEAR_WEIGHTS = {
    features.RELEASE_RECIPROCAL_RANK: 1.0,
    features.SMOOTHED_TRANSITION_SHARE: 1.5,
    features.RECENT_TRANSITION_SHARE: 1.0,
    features.TRANSITION_LIFT: 1.0,
    features.ALTERNATIVE_TRANSITION_SHARE: 0.3,
    features.COVISIT_SHARE: 0.5,
    features.EARLIER_COVISIT_SHARE: 0.5,
}


class RankingNetwork:
    def __init__(self) -> None:
        # Each row is a hidden unit's input weights and then its output weight. Row 0 is the linear layer.
        # Every worker starts from the same weights, so that averaging them is meaningful.
        self.weights = np.random.default_rng(0).normal(0, INIT_STD, (1 + HIDDEN_SIZE, FEATURE_COUNT + 1)).astype("f")
        self.weights[0] = self.weights[:, -1] = 0
        self.weights[0, list(INITIAL_LINEAR_WEIGHTS)] = list(INITIAL_LINEAR_WEIGHTS.values())
        self.weights[0, -1] = 1
        self._average_weights = self.weights.copy()
        self._mean_gradient, self._mean_square = np.zeros_like(self.weights), np.zeros_like(self.weights)
        self._step_count = 0

    def score_candidates(self, candidates: Candidates) -> Floats:
        """Return [batch, candidates] logits."""
        return _run_layers(self._average_weights, candidates)[0]

    def compute_gradient(self, candidates: Candidates, target_columns: Ints) -> Floats:
        """Return the gradient of the mean cross-entropy of `target_columns` [batch] with respect to `weights`."""
        scores, activations = _run_layers(self.weights, candidates)
        errors = np.exp(scores - scores.max(axis=1, keepdims=True))
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(len(errors)), target_columns] -= 1
        errors[np.abs(errors) < 1e-12] = 0  # subnormal numbers would slow every product below
        is_active = activations > 0
        is_active[:, 0] = True
        gradient = np.empty_like(self.weights)
        gradient[:, :-1] = ((is_active * errors[:, None]) @ candidates.features.mT).mean(axis=0) * self.weights[:, -1:]
        gradient[:, -1:] = (activations @ errors[..., None]).mean(axis=0)
        return gradient

    def train_step(self, candidates: Candidates, target_columns: Ints) -> None:
        gradient = self.compute_gradient(candidates, target_columns)
        self._step_count += 1
        self._mean_gradient += (1 - BETA1) * (gradient - self._mean_gradient)
        self._mean_square += (1 - BETA2) * (gradient * gradient - self._mean_square)
        step_size = LEARNING_RATE * (1 - BETA2**self._step_count) ** 0.5 / (1 - BETA1**self._step_count)
        self.weights -= step_size * self._mean_gradient / (np.sqrt(self._mean_square) + EPSILON)
        self._average_weights += AVERAGING_RATE * (self.weights - self._average_weights)

    def blend_weights(self, other_weights: Floats, fraction: float) -> None:
        """Move `fraction` of the way to `other_weights`."""
        for weights in self.weights, self._average_weights:
            weights += fraction * (other_weights - weights)


def _run_layers(weights: Floats, candidates: Candidates) -> tuple[Floats, Floats]:
    activations = weights[:, :-1] @ candidates.features
    np.maximum(activations[:, 1:], 0, out=activations[:, 1:])
    scores = np.ascontiguousarray(weights[:, -1]) @ activations
    return np.where(candidates.keys != 0, scores, PADDING_SCORE), activations

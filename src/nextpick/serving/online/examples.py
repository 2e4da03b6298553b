"""Training examples of the online ranker: the candidates of a list, labelled by the session's next positive event."""

from typing import NamedTuple

import numpy as np

from nextpick.serving.online.candidates import CANDIDATE_COUNT
from nextpick.serving.online.features import FEATURE_COUNT, RELEASE_RECIPROCAL_RANK, Candidates
from nextpick.utils.arrays import Floats, Ints

CAPACITY = 4096  # 9 kB each
NO_TARGET = -1


class PendingExample(NamedTuple):
    number: int  # counts all examples; it is stored at `number % CAPACITY`
    timestamp: float  # of the event that it answered


class ExampleBuffer:
    """A ring of the latest examples, which holds features and item keys but nothing that names a visitor."""

    def __init__(self) -> None:
        self.example_count = 0
        self._keys = np.zeros((CAPACITY, CANDIDATE_COUNT), np.int32)
        self._features = np.zeros((CAPACITY, FEATURE_COUNT, CANDIDATE_COUNT), np.float32)
        self._scores = np.zeros((CAPACITY, CANDIDATE_COUNT), np.float32)
        self._target_columns = np.full(CAPACITY, NO_TARGET)

    def add_examples(self, candidates: Candidates, scores: Floats) -> None:
        indices = (self.example_count + np.arange(len(scores))) % CAPACITY
        self._keys[indices], self._features[indices], self._scores[indices] = *candidates, scores
        self.example_count += len(scores)

    def label_examples(self, indices: Ints, target_keys: Ints) -> tuple[Ints, Ints]:
        """Return each target's rank by the scores that it was served with, and by the release. A miss is 0."""
        is_target = (self._keys[indices] == target_keys[:, None]) & (target_keys != 0)[:, None]
        columns = self._target_columns[indices] = np.where(is_target.any(axis=1), is_target.argmax(axis=1), NO_TARGET)
        ranks = (self._scores[indices] >= self._scores[indices, columns, None]).sum(axis=1)
        is_from_release = self._features[indices, RELEASE_RECIPROCAL_RANK, columns] > 0
        return ranks * (columns != NO_TARGET), (columns + 1) * is_from_release

    def get_batch(self, indices: Ints) -> tuple[Candidates, Ints]:
        """Return the examples among `indices` whose target was a candidate, and the columns of their targets."""
        indices = indices[self._target_columns[indices] != NO_TARGET]
        return Candidates(self._keys[indices], self._features[indices]), self._target_columns[indices]

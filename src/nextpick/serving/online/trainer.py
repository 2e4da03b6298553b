"""Trains the online ranker on each session's next positive event, and compares it with the release alone."""

from collections.abc import Callable, Sequence

import numpy as np

from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.online.candidates import RELEASE_CANDIDATE_COUNT
from nextpick.serving.online.examples import CAPACITY, ExampleBuffer, PendingExample
from nextpick.serving.online.features import Candidates
from nextpick.serving.online.model import RankerModel
from nextpick.serving.online.user_quota import UserQuota
from nextpick.utils.arrays import Floats, Ints
from nextpick.utils.token_bucket import TokenBucket

TRAINING_BATCH_SIZE = 16
# So that no bot trains the ranker, neither a session nor a user in one `UserQuota` window gives more than this many.
MAX_VISITOR_EXAMPLES = 19
# A small batch is learned from whole. A large one means that the worker is busy, and is sampled.
MIN_SAMPLE_SIZE, ACTIVE_SAMPLE_FRACTION, INACTIVE_SAMPLE_FRACTION = 32, 1 / 4, 1 / 32
MAX_EXAMPLES_PER_SECOND = 300  # of event time, so that an example outlasts the wait for its label


class RankerTrainer:
    def __init__(self, model: RankerModel, count: int) -> None:
        """`count` is the length of the lists that are compared."""
        self._model, self._count = model, min(count, RELEASE_CANDIDATE_COUNT)
        self._examples, self._budget = ExampleBuffer(), TokenBucket(MAX_EXAMPLES_PER_SECOND, CAPACITY)
        self._quota = UserQuota(MAX_VISITOR_EXAMPLES, CAPACITY)
        self._pending: dict[int, PendingExample] = {}  # by the session's cache row
        self._labelled_numbers: list[int] = []  # with `_target_keys`, until there are enough for a training step
        self._target_keys: list[int] = []

    def sample_rows(self, queries: Sequence[RecommendationQuery]) -> list[int]:
        """Return the rows of the stream's `queries` that become examples."""
        if not (queries[0].cache_row and (last := queries[-1].current)):
            return []
        fraction = ACTIVE_SAMPLE_FRACTION if self._model.gain.is_active else INACTIVE_SAMPLE_FRACTION
        if self._model.is_warming_up:
            fraction = 1
        size = min(len(queries), max(MIN_SAMPLE_SIZE, int(len(queries) * fraction)))
        rows = (index * len(queries) // size for index in self._budget.sample_indices(size, last.timestamp))
        self._quota.advance_time(last.timestamp)
        return [row for row in rows if self._admit_example(queries[row])]

    def learn_batch(
        self,
        queries: Sequence[RecommendationQuery],
        sampled_rows: list[int],
        get_keys: Callable[[list[str]], Ints],
    ) -> None:
        """Label the examples that `queries` follow, and await the labels of `sampled_rows`, just added.

        `queries` are resolved, so only a positive event has `viewed`.
        """
        pending, target_ids = self._pending, []
        first_number = self._examples.example_count - len(sampled_rows)
        new_numbers = {row: number for number, row in enumerate(sampled_rows, first_number)}
        min_number = self._examples.example_count - CAPACITY
        for row, query in enumerate(queries):
            if query.cache_row in pending and (viewed := query.viewed):
                example = pending.pop(query.cache_row)
                # A cache row is reused, and only the timestamp shows that this is the same session.
                if example.timestamp == query.cached_time:
                    self._labelled_numbers.append(example.number)
                    target_ids.append(viewed.item_id)
            if row in new_numbers and query.viewed:
                pending[query.cache_row] = PendingExample(new_numbers[row], query.viewed.timestamp)
        if len(pending) > 2 * CAPACITY:
            self._pending = {row: example for row, example in pending.items() if example.number >= min_number}
        if target_ids:
            self._target_keys += get_keys(target_ids).tolist()
        if len(self._target_keys) >= TRAINING_BATCH_SIZE:
            numbers, keys = np.array(self._labelled_numbers), np.array(self._target_keys)
            self._labelled_numbers, self._target_keys = [], []
            if (is_stored := numbers >= min_number).any():
                self._train_on_examples(numbers[is_stored] % CAPACITY, keys[is_stored])

    def add_examples(self, candidates: Candidates, scores: Floats) -> None:
        self._examples.add_examples(candidates, scores)

    def _admit_example(self, query: RecommendationQuery) -> bool:
        if not query.viewed or len(query.session) > MAX_VISITOR_EXAMPLES:
            return False
        return self._quota.admit_event(query.user_id)

    def _train_on_examples(self, indices: Ints, target_keys: Ints) -> None:
        ranks, release_ranks = self._examples.label_examples(indices, target_keys)
        self._model.gain.record_cases(ranks * (ranks <= self._count), release_ranks * (release_ranks <= self._count))
        self._model.case_count += len(indices)
        for batch in np.array_split(indices, max(1, len(indices) // TRAINING_BATCH_SIZE)):
            candidates, target_columns = self._examples.get_batch(batch)
            if len(target_columns):
                self._model.network.train_step(candidates, target_columns)

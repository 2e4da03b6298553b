"""Combines the components of a release into one ranking: by weighted sum, by switching, or as a cascade."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numba import boolean, float32

from nextpick.config.feeds import Combine
from nextpick.releases.manifest import ComponentSpec
from nextpick.serving.encoders.base import ComponentQueries, QueryEncoder
from nextpick.serving.retrieval.base import ItemFilter, Retriever, ScoredItems, SearchBatch, select_top_items
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly

MIN_CANDIDATE_COUNT = 100  # that each component retrieves for a weighted feed or a cascade
SHARED_CANDIDATE_FACTOR = 5  # times the list length, if some components of a weighted feed retrieve none
MIN_SHARED_CANDIDATE_FRACTION = 0.5  # if fewer items are eligible, every component of a weighted feed retrieves


@dataclass(frozen=True)
class Component:
    """One history model, or the sequence models that share an item embedding table."""

    spec: ComponentSpec
    encoder: QueryEncoder
    retriever: Retriever


class NegativeEmbeddings(NamedTuple):
    """The negative items of the queries at `rows`, as each component encodes them."""

    rows: Ints
    embeddings: list[Floats]


@dataclass(slots=True)
class EncodedQueryBatch:
    components: list[ComponentQueries]
    recent_items: Int32s  # [batch, 2]; the last two known items, newest first
    excluded_items: Int32s  # [batch, any]
    is_switched: Mask | None = None  # in a switching feed, where the second component answers
    negatives: NegativeEmbeddings | None = None  # `select_rows` omits it, since `components` already reflect it

    def __len__(self) -> int:
        return len(self.recent_items)

    def select_rows(self, rows: Ints) -> EncodedQueryBatch:
        components = [queries.select_rows(rows) for queries in self.components]
        is_switched = None if self.is_switched is None else self.is_switched[rows]
        return EncodedQueryBatch(components, self.recent_items[rows], self.excluded_items[rows], is_switched)

    def select_rows_with_negatives(self, rows: Ints) -> EncodedQueryBatch:
        """Like `select_rows`, for ascending `rows`, but it keeps their `negatives`."""
        batch, negatives = self.select_rows(rows), self.negatives
        if negatives and (mask := np.isin(negatives.rows, rows)).any():
            embeddings = [each[mask] for each in negatives.embeddings]
            batch.negatives = NegativeEmbeddings(rows.searchsorted(negatives.rows[mask]), embeddings)
        return batch

    def get_search_batch(self, component_index: int) -> SearchBatch:
        queries = self.components[component_index]
        return SearchBatch(queries.embeddings, queries.session_items, self.excluded_items, queries.device_embeddings)


class Ensemble:
    def __init__(self, components: Sequence[Component], combine: Combine, mean_rating: float) -> None:
        self.components, self._combine, self._mean_rating = components, combine, mean_rating
        self._weights = np.array([component.spec.weight for component in components], np.float32)
        self._name = "+".join(component.spec.name for component in components)

    def rank_items(
        self, batch: EncodedQueryBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> ScoredItems:
        """Return each query's best `count + overfetch_count` items. A query with no signal gets only padding."""
        if len(self.components) == 1:
            return self._retrieve_component(0, batch, count, item_filter, overfetch_count)
        if batch.is_switched is not None:
            first, second = (self._retrieve_component(n, batch, count, item_filter, overfetch_count) for n in (0, 1))
            first.item_indices[batch.is_switched] = second.item_indices[batch.is_switched]
            first.scores[batch.is_switched] = second.scores[batch.is_switched]
            return first
        length = count + overfetch_count
        if self._combine == "cascade":
            candidates, scores = self._retrieve_component(0, batch, max(length, MIN_CANDIDATE_COUNT), item_filter)
            rescored = self.components[1].retriever.score_candidates(batch.get_search_batch(1), candidates)
            scores = np.where(batch.components[1].has_signal[:, None], rescored, scores)
        else:
            candidates, component_scores = self.score_retrieved_items(batch, count, item_filter, overfetch_count)
            scores = np.einsum("c,cqi->qi", self._weights, self.standardize_scores(batch, candidates, component_scores))
        return select_top_items(candidates, scores, length)

    def score_items(self, batch: EncodedQueryBatch, item_indices: Ints) -> tuple[Floats, Mask]:
        """Return the combined scores of `item_indices` [batch, any], and whether each query has a signal."""
        has_signal = np.stack([queries.has_signal for queries in batch.components])
        if len(self.components) > 1 and self._combine == "weighted":
            return np.tensordot(self._weights, self.compute_standard_scores(batch, item_indices), 1), has_signal.any(0)
        uses_last = has_signal[-1] if batch.is_switched is None else batch.is_switched
        scores = self.compute_component_scores(batch, item_indices)
        return np.where(uses_last[:, None], scores[-1], scores[0]), np.where(uses_last, has_signal[-1], has_signal[0])

    def rank_candidates(self, batch: EncodedQueryBatch, candidates: Ints, count: int) -> ScoredItems:
        """Return the best `count` of each query's own `candidates` [batch, any] that it does not exclude."""
        scores, has_signal = self.score_items(batch, candidates)
        length = count + batch.excluded_items.shape[1]
        if length < candidates.shape[1]:
            best = np.where(candidates > 0, -scores, np.inf).argpartition(length)[:, :length]
            candidates, scores = np.take_along_axis(candidates, best, 1), np.take_along_axis(scores, best, 1)
        offsets = np.arange(len(batch))[:, None] << 32
        is_allowed = ~np.isin(offsets + candidates, offsets + batch.excluded_items) & has_signal[:, None]
        return select_top_items(candidates * is_allowed, scores, count)

    def score_retrieved_items(
        self, batch: EncodedQueryBatch, count: int, item_filter: ItemFilter | None = None, overfetch_count: int = 0
    ) -> tuple[Ints, Floats]:
        """Return the union of the retrieving components' best items, and their `compute_component_scores`.

        A duplicate is replaced by 0.
        """
        # `retrieves` was validated on short lists of the whole catalogue. Otherwise there may be too few neighbours.
        is_selective = item_filter is not None and item_filter.eligible_fraction < MIN_SHARED_CANDIDATE_FRACTION
        needs_all, length = (
            is_selective or count > MIN_CANDIDATE_COUNT,
            max(count + overfetch_count, MIN_CANDIDATE_COUNT),
        )
        indices = [n for n, component in enumerate(self.components) if component.spec.retrieves or needs_all]
        if len(indices) < len(self.components):
            length = max(length, SHARED_CANDIDATE_FACTOR * count)
        retrieved = [self._retrieve_component(index, batch, length, item_filter) for index in indices]
        if len(retrieved) == 1:
            [(candidates, retrieved_scores)] = retrieved
            scores = [
                retrieved_scores
                if n in indices
                else each.retriever.score_candidates(batch.get_search_batch(n), candidates)
                for n, each in enumerate(self.components)
            ]
            return candidates, np.stack(scores)
        candidates = np.hstack([scored.item_indices for scored in retrieved])
        candidates.sort(axis=1)
        candidates[:, 1:] *= candidates[:, 1:] != candidates[:, :-1]
        return candidates, self.compute_component_scores(batch, candidates)

    def compute_component_scores(self, batch: EncodedQueryBatch, candidates: Ints) -> Floats:
        """Return [components, batch, any] scores, each on its own model's scale."""
        retrievers = enumerate(component.retriever for component in self.components)
        return np.stack([each.score_candidates(batch.get_search_batch(n), candidates) for n, each in retrievers])

    def compute_standard_scores(self, batch: EncodedQueryBatch, candidates: Ints) -> Floats:
        """Return [components, batch, any] z-scores within each row, which makes the components comparable."""
        return self.standardize_scores(batch, candidates, self.compute_component_scores(batch, candidates))

    def standardize_scores(self, batch: EncodedQueryBatch, candidates: Ints, scores: Floats) -> Floats:
        """Turn the `scores` [components, batch, any] of `candidates` into z-scores, in place, and return them."""
        is_item = np.ascontiguousarray(candidates > 0)
        for component_scores, queries in zip(scores, batch.components, strict=True):
            _standardize_rows(component_scores, is_item, np.ascontiguousarray(queries.has_signal))
        return scores

    def compute_similarities(self, embeddings: Sequence[Floats], item_indices: Ints, reference_items: Ints) -> Floats:
        """Return [batch, items] z-scores among `reference_items`, the highest for any component's `embeddings`."""
        candidates = np.tile(np.concatenate([item_indices, reference_items]), (len(embeddings[0]), 1))
        standard_scores = []
        for component, batch in zip(self.components, map(SearchBatch.from_embeddings, embeddings), strict=True):
            scores, reference = np.hsplit(component.retriever.score_candidates(batch, candidates), [len(item_indices)])
            standard_scores.append(
                (scores - reference.mean(axis=1)[:, None]) / (reference.std(axis=1)[:, None] + 1e-12)
            )
        return np.max(standard_scores, axis=0)

    def get_component_weights(self, batch: EncodedQueryBatch) -> Floats:
        """Return [components, batch] weights that sum to 1 for each query."""
        if batch.is_switched is not None:
            return np.stack([~batch.is_switched, batch.is_switched]).astype(np.float32)
        weights = self._weights.copy()
        if self._combine == "cascade":
            weights[:-1] = 0
        return np.repeat(weights[:, None] / weights.sum(), len(batch), axis=1)

    def predict_ratings(self, batch: EncodedQueryBatch, item_indices: Ints) -> Floats:
        """Return the ratings of `item_indices` [batch, any]. Every component must predict ratings."""
        min_rating, max_rating = self.components[-1].spec.rating_range or (-np.inf, np.inf)
        scores = self.compute_component_scores(batch, item_indices).clip(min_rating, max_rating)
        ratings = (scores * self.get_component_weights(batch)[..., None]).sum(axis=0)
        return np.where(item_indices > 0, ratings, np.float32(self._mean_rating))

    def get_model_names(self, batch: EncodedQueryBatch) -> list[str]:
        """Return the name of the models that answer each query."""
        if batch.is_switched is None:
            return [self._name] * len(batch)
        return [self.components[is_switched].spec.name for is_switched in batch.is_switched.tolist()]

    def _retrieve_component(
        self, index: int, batch: EncodedQueryBatch, count: int, item_filter: ItemFilter | None, overfetch_count: int = 0
    ) -> ScoredItems:
        retriever = self.components[index].retriever
        scored = retriever.retrieve_candidates(batch.get_search_batch(index), count, item_filter, overfetch_count)
        scored.item_indices[~batch.components[index].has_signal] = 0
        return scored


@compile_eagerly((float32[:, ::1], boolean[:, ::1], boolean[::1]))
def _standardize_rows(scores: Floats, is_item: Mask, has_signal: Mask) -> None:
    """Replace `scores` by their z-scores among each row's items. Padding, and a row with no signal, become 0."""
    zero = np.float32(0)
    for row in range(len(scores)):
        total = item_count = square_total = zero
        for column in range(scores.shape[1]):
            score = scores[row, column]
            total += score if is_item[row, column] else zero
            item_count += np.float32(is_item[row, column])
        item_count = max(item_count, np.float32(1))
        mean = total / item_count
        for column in range(scores.shape[1]):
            deviation = scores[row, column] - mean
            scores[row, column] = deviation if is_item[row, column] else zero
            square_total += scores[row, column] * scores[row, column]
        scale = np.float32(has_signal[row] / (np.sqrt(square_total / item_count) + 1e-12))
        for column in range(scores.shape[1]):
            scores[row, column] *= scale

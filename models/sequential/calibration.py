"""Corrects a trained network's systematic errors on new sessions, as measured on the held-out sessions.

The network is trained in random order, so it cannot see which items are trending. It has also partly memorised its
training sessions, so it overweights embedding similarity, and underweights repeats and frequent transitions.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from nextpick.features.transitions import (
    BOOST_COLUMN_COUNT,
    MAX_SUCCESSOR_COUNT,
    SLOT_COLUMNS,
    SLOT_RANKS,
    SLOT_WEIGHTS,
    TransitionTable,
    get_slot_sources,
)
from nextpick.models.base import BIAS_COLUMN, EMBEDDING_DIM
from nextpick.models.hyperparameters import Count, Dimension, ModelConfig, NonNegative, Positive
from nextpick.models.sequential.event_sequences import EventSequence
from nextpick.models.sequential.loss import LOGIT_SCALE
from nextpick.models.sequential.network import REPEAT_BIAS_COUNT, SequenceNetwork, get_repeat_biases
from nextpick.models.sequential.transitions import TransitionBatch, TransitionCounts, TransitionScorer
from nextpick.models.sequential.validation import iter_case_scores
from nextpick.models.sequential.windows import SessionWindows
from nextpick.utils.arrays import Floats, Ints

MAX_BOOST = 1.99  # The stored fixed-point numbers end at 2.


class CalibrationConfig(ModelConfig, frozen=True):
    # From the newest event to the oldest, an event's weight falls by each of these powers of e.
    decay_rates: tuple[float, ...] = 0, 4, 16, 64
    hidden_dim: Dimension = 8
    case_count: Count = 16_000
    candidate_count: Count = 80
    trend_scale: Positive = 0.7  # below 1, because a release serves for longer than the held-out sessions span
    l2_weight: NonNegative = 3.0  # so that a few cases change little


class EventStatistics(NamedTuple):
    """All that calibration needs of the events that the network has been trained on."""

    trend_features: Tensor  # [items, any]
    transitions: TransitionCounts


class _Cases(NamedTuple):
    """The held-out cases whose target is among the network's top candidates."""

    logits: Tensor  # [cases, candidates]
    items: Tensor  # [cases, candidates]
    repeat_counts: Tensor  # [cases, candidates, REPEAT_BIAS_COUNT]
    target_ranks: Tensor  # [cases]
    slot_sources: Tensor  # [cases, slots]


class _BoostedCandidates(NamedTuple):
    """Each entry adds one boost of one pair of items to one candidate's logit."""

    pair_features: Tensor  # [pairs, any]
    boost_indices: Tensor  # [entries]; into the flattened boosts [pairs, BOOST_COLUMN_COUNT]
    logit_indices: Tensor  # [entries]; into the flattened logits [cases, candidates]
    weights: Tensor  # [entries]


class Calibration(nn.Module):
    config = CalibrationConfig()

    def __init__(self, initial_weights: Floats | None = None, is_temporal: bool = True) -> None:
        """Every fit starts from, and is regularised towards, `initial_weights`. The default barely changes a score.

        Unless the held-out sessions follow the others in time (`is_temporal`), the trend weights are not fitted.
        """
        super().__init__()
        self._is_temporal, feature_count = is_temporal, len(self.config.decay_rates) + 2
        # The order of the parameters is the stored format of `get_weights`.
        self.hidden_layer = nn.Linear(feature_count, self.config.hidden_dim).requires_grad_(is_temporal)
        self.bias_weights = nn.Parameter(torch.zeros(feature_count + self.config.hidden_dim), is_temporal)
        self.repeat_offsets = nn.Parameter(torch.zeros(REPEAT_BIAS_COUNT))
        self.log_scale = nn.Parameter(torch.zeros(()))  # of the network's own logits
        self.transition_scorer = TransitionScorer(self.config.hidden_dim)
        self._initial_weights = torch.tensor(self.get_weights())
        if initial_weights is not None:  # Those of a release without a transition table end before its scorer.
            self._initial_weights[: len(initial_weights)] = torch.tensor(initial_weights)
        vector_to_parameters(self._initial_weights.clone(), self.parameters())

    def get_weights(self) -> Floats:
        return parameters_to_vector(self.parameters()).detach().numpy()

    def compute_statistics(self, chunks: Sequence[EventSequence], item_count: int) -> EventStatistics:
        trend_features = self._compute_trend_features(chunks, item_count)
        return EventStatistics(trend_features, TransitionCounts(chunks, item_count, self._is_temporal))

    def fit(self, network: SequenceNetwork, statistics: EventStatistics, validation_windows: SessionWindows) -> None:
        """Find the weights that best re-rank the network's top candidates. This resets the network's calibration."""
        network.reset_calibration()
        vector_to_parameters(self._initial_weights.clone(), self.parameters())
        cases = self._collect_cases(network, validation_windows)
        boosted = self._find_boosted_candidates(network, statistics, cases)
        distinct_items, positions = cases.items.unique(return_inverse=True)
        features = statistics.trend_features[distinct_items]
        device = network.item_embeddings.device
        cases = _Cases(*(field.to(device) for field in cases))
        boosted = _BoostedCandidates(*(field.to(device) for field in boosted))
        features, positions, initial_weights = (
            each.to(device) for each in (features, positions, self._initial_weights)
        )
        optimizer = torch.optim.LBFGS(self.to(device).parameters(), max_iter=100, line_search_fn="strong_wolfe")

        def compute_loss() -> Tensor:
            optimizer.zero_grad()
            logits = self.log_scale.exp() * cases.logits + self._compute_biases(features).take(positions)
            logits = logits + cases.repeat_counts @ self.repeat_offsets
            boosts = self.transition_scorer(boosted.pair_features).take(boosted.boost_indices) * boosted.weights
            logits = logits.flatten().index_add(0, boosted.logit_indices, boosts).view(logits.shape)
            loss = nn.functional.cross_entropy(logits, cases.target_ranks, reduction="sum")
            change = parameters_to_vector(self.parameters()) - initial_weights
            loss = (loss + self.config.l2_weight * change.square().sum()) / max(1, len(logits))
            loss.backward()
            return loss

        optimizer.step(compute_loss)
        self.cpu()

    @torch.no_grad()
    def apply_to(self, network: SequenceNetwork, statistics: EventStatistics) -> None:
        """Write the item biases and the repeat offsets into `network`."""
        features = statistics.trend_features[1:]
        biases = self.config.trend_scale / self._get_scale() * self._compute_biases(features)
        network.item_embeddings[1:, BIAS_COLUMN] = biases - biases.mean()
        network.repeat_offsets.copy_(self.repeat_offsets / self._get_scale())

    @torch.no_grad()
    def build_transition_table(self, network: SequenceNetwork, statistics: EventStatistics) -> TransitionTable:
        """Return every item's successors, with boosts on the scale of the network's scores."""
        shape = len(network.item_embeddings), MAX_SUCCESSOR_COUNT
        table = TransitionTable(np.zeros(shape, np.int32), np.zeros((*shape, BOOST_COLUMN_COUNT), np.float32))
        for batch in statistics.transitions.iter_batches(_get_directions(network)):
            boosts = self.transition_scorer(torch.from_numpy(batch.features)) / self._get_scale()
            table.successors[batch.sources, batch.ranks] = batch.successors
            table.boosts[batch.sources, batch.ranks] = boosts.clamp(max=MAX_BOOST).numpy()
        return table

    def _get_scale(self) -> Tensor:
        """Return the calibrated logits per unit of score."""
        return LOGIT_SCALE * self.log_scale.exp()

    def _collect_cases(self, network: SequenceNetwork, windows: SessionWindows) -> _Cases:
        batches = []
        for scores, targets, recent_items in iter_case_scores(network, windows, self.config.case_count):
            top_scores, items = scores.topk(min(self.config.candidate_count, scores.shape[1] - 1))
            rows, target_ranks = (items == targets).nonzero().unbind(1)
            one_hot = torch.eye(EMBEDDING_DIM + REPEAT_BIAS_COUNT, device=scores.device)[EMBEDDING_DIM:]
            is_repeat = (items[rows, :, None] == recent_items[rows, None]).float()
            repeat_counts = is_repeat @ get_repeat_biases(one_hot, recent_items.shape[1]).T
            sources = torch.from_numpy(get_slot_sources(recent_items[rows].cpu().numpy()))
            batches.append(_Cases(LOGIT_SCALE * top_scores[rows], items[rows], repeat_counts, target_ranks, sources))
        return _Cases(*(torch.cat(field).cpu() for field in zip(*batches, strict=True)))

    def _find_boosted_candidates(
        self, network: SequenceNetwork, statistics: EventStatistics, cases: _Cases
    ) -> _BoostedCandidates:
        sources = cases.slot_sources.numpy()
        batches = statistics.transitions.iter_batches(_get_directions(network), np.unique(sources))
        pairs = TransitionBatch(*map(np.concatenate, zip(*batches, strict=True)))
        slot_pairs = pairs.sources.searchsorted(sources) + SLOT_RANKS
        rows, slots = (slot_pairs < pairs.sources.searchsorted(sources, "right")).nonzero()
        slot_pairs = slot_pairs[rows, slots]
        entries, columns = (cases.items.int().numpy()[rows] == pairs.successors[slot_pairs, None]).nonzero()
        used_pairs, pair_indices = np.unique(slot_pairs[entries], return_inverse=True)
        boost_indices: Ints = pair_indices * BOOST_COLUMN_COUNT + SLOT_COLUMNS[slots[entries]]
        logit_indices: Ints = rows[entries] * cases.items.shape[1] + columns
        arrays = pairs.features[used_pairs], boost_indices, logit_indices, SLOT_WEIGHTS[slots[entries]]
        return _BoostedCandidates(*map(torch.from_numpy, arrays))

    def _compute_biases(self, features: Tensor) -> Tensor:
        return torch.cat([features, nn.functional.silu(2 * self.hidden_layer(features))], 1) @ self.bias_weights

    def _compute_trend_features(self, chunks: Iterable[EventSequence], item_count: int) -> Tensor:
        """Return the logs of each item's event count at each decay rate, and of its first and last event's ages."""
        oldest, newest = np.zeros(item_count, np.float32), np.ones(item_count, np.float32)
        counts = np.zeros((len(self.config.decay_rates), item_count))
        for items, _, ages in chunks:
            np.maximum.at(oldest, items, ages)
            np.minimum.at(newest, items, ages)
            counts += [np.bincount(items, np.exp(-rate * ages), item_count) for rate in self.config.decay_rates]
        features = [*map(np.log1p, counts), np.log(oldest + 0.01), np.log(newest + 0.002)]
        return torch.from_numpy(np.stack(features, 1)).float()


def _get_directions(network: SequenceNetwork) -> Floats:
    return network.get_normalized_embeddings()[:, :BIAS_COLUMN].cpu().numpy()

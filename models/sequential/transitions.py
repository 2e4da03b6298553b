"""Counts how often each item follows each other item in training, and maps those counts to boosts.

An embedding table generalises between items, but blurs which one of several similar items comes next.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from nextpick.data.chunked_frames import ChunkedFrame, add_row_index
from nextpick.data.session_chunks import POSITION
from nextpick.features.transitions import BOOST_COLUMN_COUNT, MAX_SUCCESSOR_COUNT
from nextpick.models.sequential.event_sequences import EventSequence
from nextpick.utils.arrays import Floats, Ints

MAX_DISTANCE = 10  # in events, forward and backward
DISTANCE_BIN_EDGES = -1, 0, 2, 3  # The bins are the distances up to -2, -1, 1, 2, and from 3.
BACKWARD_WEIGHT = 0.5
DECAY_RATE = 8  # From the newest event to the oldest, an event's recent weight falls by this power of e.
RECENT_WEIGHT = 0.25  # of the recent count beside the total count, in the choice of an item's successors
MAX_SESSION_WEIGHT = 3  # of one item's events in one session, so that a bot cannot create a frequent transition
EVENT_BATCH_SIZE, PAIR_BATCH_SIZE = 20_000, 20_000
FEATURE_COUNT = 13

_DISTANCES = np.delete(np.arange(-MAX_DISTANCE, MAX_DISTANCE + 1), MAX_DISTANCE)
_BIN_COUNT = len(DISTANCE_BIN_EDGES) + 1


class TransitionBatch(NamedTuple):
    """Pairs of an item and one of its successors, sorted by source item and then by rank."""

    sources: Ints
    ranks: Ints
    successors: Ints
    features: Floats  # [pairs, FEATURE_COUNT]


class TransitionScorer(nn.Module):
    """Maps `TransitionBatch.features` to positive boosts [pairs, BOOST_COLUMN_COUNT], in logits."""

    def __init__(self, hidden_dim: int) -> None:
        super().__init__()
        self.hidden_layer = nn.Linear(FEATURE_COUNT, hidden_dim)
        self.output_weights = nn.Parameter(torch.zeros(FEATURE_COUNT + hidden_dim + 1, BOOST_COLUMN_COUNT))

    def forward(self, features: Tensor) -> Tensor:
        inputs = torch.cat([features, nn.functional.silu(2 * self.hidden_layer(features))], 1)
        # The offset makes the boosts negligible until they are fitted.
        return nn.functional.softplus(inputs @ self.output_weights[:-1] + self.output_weights[-1] - 1, beta=2)


class TransitionCounts:
    """The counts of each item's most frequent successors, which stay on disk for a large catalogue."""

    def __init__(self, chunks: Iterable[EventSequence], item_count: int, is_temporal: bool) -> None:
        """Unless `is_temporal`, the ages of the events are ignored."""
        item_counts = np.zeros((2, item_count))  # in total, and recent

        def iter_neighbourhoods() -> Iterator[pl.DataFrame]:
            for items, sessions, ages in chunks:
                recencies = DECAY_RATE * np.exp(-DECAY_RATE * ages) if is_temporal else np.ones_like(ages)
                _, groups, sizes = np.unique(sessions * item_count + items, return_inverse=True, return_counts=True)
                weights = np.minimum(1, MAX_SESSION_WEIGHT / sizes)[groups]
                item_counts[:] += [np.bincount(items, each, item_count) for each in (weights, weights * recencies)]
                yield _gather_neighbourhoods(items, sessions, weights, recencies)

        neighbourhoods = ChunkedFrame.from_frames(add_row_index(iter_neighbourhoods(), POSITION))
        # With POSITION in the key, the events of a very frequent item do not all share one chunk.
        self._pairs = ChunkedFrame.from_frames(
            _count_pairs(neighbourhoods.sort_by(pl.struct("item", POSITION)), item_count)
        )
        self._item_features = (np.log1p(item_counts.T / [1, DECAY_RATE]) / 2).astype(np.float32)

    def iter_batches(self, embeddings: Floats, sources: Ints | None = None) -> Iterator[TransitionBatch]:
        """Yield one or more batches with the pairs of `sources`, or of all items. `embeddings` have unit norm."""
        pairs = (
            self._pairs if sources is None else self._pairs.filter(pl.col("source").is_in(pl.Series(sources).implode()))
        )
        for chunk in pairs:
            for offset in range(0, max(1, chunk.height), PAIR_BATCH_SIZE):
                first, ranks, second, counts = (column.to_numpy() for column in chunk.slice(offset, PAIR_BATCH_SIZE))
                cosines, item_features = np.vecdot(embeddings[first], embeddings[second]), self._item_features
                columns = np.log1p(counts), item_features[first], item_features[second], 3 * cosines, first == second
                yield TransitionBatch(first, ranks, second, np.column_stack(columns).astype(np.float32))


def _gather_neighbourhoods(items: Ints, sessions: Ints, weights: np.ndarray, recencies: Floats) -> pl.DataFrame:
    """Return a row for each event, with the item at each of _DISTANCES in its session, or 0, and that pair's weight."""
    neighbours, pair_weights = (np.zeros((len(_DISTANCES), len(items)), dtype) for dtype in (np.int32, np.float32))
    for distance in range(1, MAX_DISTANCE + 1):
        earlier, later = slice(-distance), slice(distance, None)
        is_pair = (sessions[earlier] == sessions[later]) & (items[earlier] > 0) & (items[later] > 0)
        forward, backward = MAX_DISTANCE + distance - 1, MAX_DISTANCE - distance
        neighbours[forward, earlier], neighbours[backward, later] = items[later] * is_pair, items[earlier] * is_pair
        pair_weights[forward, earlier] = pair_weights[backward, later] = (
            np.minimum(weights[earlier], weights[later]) * is_pair
        )
    return pl.DataFrame({"item": items, "recency": recencies, "neighbours": neighbours.T, "weights": pair_weights.T})


def _count_pairs(neighbourhoods: ChunkedFrame, item_count: int) -> Iterator[pl.DataFrame]:
    """Yield the best pairs of each item. `neighbourhoods` are sorted by item."""
    keys, totals = np.zeros(0, np.int64), np.zeros((0, _BIN_COUNT + 3))
    for chunk in neighbourhoods:
        for events in chunk.iter_slices(EVENT_BATCH_SIZE):
            keys, totals = _add_pairs(keys, totals, events, item_count)
            end = keys.searchsorted(events["item"][-1] * item_count)  # The last item may have more events.
            yield _select_best_pairs(keys[:end], totals[:end], item_count)
            keys, totals = keys[end:], totals[end:]
    yield _select_best_pairs(keys, totals, item_count)


def _add_pairs(keys: Ints, totals: np.ndarray, events: pl.DataFrame, item_count: int) -> tuple[Ints, np.ndarray]:
    """Return the sorted `keys` of pairs and their `totals` [pairs, any], with the pairs of `events` added.

    The totals are the count in each distance bin, two recent counts, and the strength by which pairs are ranked.
    """
    items, recencies, neighbours, weights = (
        events[name].to_numpy() for name in ("item", "recency", "neighbours", "weights")
    )
    rows, columns = neighbours.nonzero()
    recencies, weights, distances = recencies[rows], weights[rows, columns].astype(np.float64), _DISTANCES[columns]
    keys, pairs = np.unique(
        np.concatenate([keys, items[rows] * item_count + neighbours[rows, columns]]), return_inverse=True
    )
    previous_pairs, pairs = np.split(pairs, [len(totals)])
    bins = pairs * _BIN_COUNT + np.digitize(_DISTANCES, DISTANCE_BIN_EDGES)[columns]
    by_distance = np.bincount(bins, weights, len(keys) * _BIN_COUNT).reshape(-1, _BIN_COUNT)
    proximities = weights * (np.where(_DISTANCES > 0, 1, BACKWARD_WEIGHT) / np.abs(_DISTANCES))[columns]
    recent = (each * recencies / DECAY_RATE for each in (weights * (distances == 1), proximities))
    strengths = proximities * (1 + RECENT_WEIGHT * recencies)
    sums = np.column_stack(
        [by_distance, *(np.bincount(pairs, each, len(keys)) for each in (*recent, strengths))]
    ).astype(np.float64, copy=False)
    sums[previous_pairs] += totals
    return keys, sums


def _select_best_pairs(keys: Ints, totals: np.ndarray, item_count: int) -> pl.DataFrame:
    # Rounding keeps the order of summation from breaking ties.
    (sources, successors), totals = np.divmod(keys, item_count), totals.astype(np.float32)
    ranks = np.arange(len(keys)) - sources.searchsorted(sources)
    kept = np.lexsort((-totals[:, -1], sources))[is_kept := ranks < MAX_SUCCESSOR_COUNT]
    return pl.DataFrame(
        {"source": sources[kept], "rank": ranks[is_kept], "successor": successors[kept], "counts": totals[kept, :-1]}
    )

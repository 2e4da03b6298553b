"""Item-based neighbours by conditional probability (Deshpande and Karypis 2004), which is asymmetric."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.sparse import coo_array, csr_array, vstack

from nextpick.data.interactions import Interactions
from nextpick.models.common.neighbours import (
    NeighbourConfig,
    NeighbourModel,
    keep_largest_entries,
    normalize_rows,
    remove_self_pairs,
)
from nextpick.models.common.window_counts import WindowCounts
from nextpick.models.hyperparameters import Fraction, NonNegative, Positive, Range, SearchSpace
from nextpick.records.metadata import Metadata
from nextpick.utils.arrays import Ints

ADJACENCY_WINDOW = 5  # lines


class ItemProbConfig(NeighbourConfig, frozen=True):
    popularity_weight: NonNegative = 1e-8
    damping: Fraction = 1.0  # a history or an order of n items has the weight n ** -damping
    shrinkage: Positive = 10.0  # added to each item's count, to discount rare items
    # A pair's count is divided by these powers of its items' counts. With 1 and 0, it is a conditional probability.
    input_exponent: Fraction = 0.8
    output_exponent: Fraction = 0.25
    # The extra weight of nearby lines, relative to that of all pairs. In a large order, they were chosen together.
    adjacency_weight: NonNegative = 0.1
    # A neighbour is multiplied by this power of its trend: its fraction of recent lines over its fraction of all.
    trend_exponent: Fraction = 0.3
    trend_half_life: Positive = 0.07  # as a fraction of the lines
    category_weight: NonNegative = 0.001  # of the neighbours that an item inherits from its category

    search_space = SearchSpace(
        neighbour_count=Range(20, 400, log=True),
        damping=Range(0, 1),
        shrinkage=Range(0.5, 200, log=True),
        input_exponent=Range(0.3, 1),
        output_exponent=Range(0, 0.7),
        adjacency_weight=Range(0, 0.5),
        trend_exponent=Range(0, 1),
    )


class ItemProb(NeighbourModel):
    """An item's neighbours are the likeliest other items of a history that has it, discounted by their popularity.

    The neighbours of the items with the same `categories` fill a short list, so a rarely sold phone gets the
    accessories of other phones before it gets the most popular items, which may be phones.
    """

    config = ItemProbConfig()

    def iter_similarities(self, data: Interactions) -> Iterator[tuple[Ints, coo_array]]:
        nearest = vstack(list(self._iter_nearest_items(data)), "csr")
        memberships = _build_memberships(data.item_metadata)
        by_category = keep_largest_entries(memberships.T @ nearest, self.config.neighbour_count)
        inherited = self.config.category_weight * normalize_rows(by_category.tocsr())
        for items in self.split_items(np.full(data.shape[1], 2 * self.config.neighbour_count)):
            yield items, remove_self_pairs(items, nearest[items] + memberships[items] @ inherited)

    def _iter_nearest_items(self, data: Interactions) -> Iterator[coo_array]:
        """Yield the largest similarities [batch, items] of consecutive batches of items."""
        config, item_count, lengths = self.config, data.shape[1], np.diff(data.starts)[data.users]
        weights = lengths ** -float(config.damping) * (lengths > 1)
        weights /= weights.mean() or 1
        counts = np.bincount(data.items, weights, item_count) + config.shrinkage
        by_user = csr_array((np.ones(len(data)), (data.users, data.items)), data.shape)
        by_item = csr_array((weights, (data.items, data.users)), data.shape[::-1])
        input_factors = counts**-config.input_exponent
        output_factors = counts**-config.output_exponent * self._compute_trends(data, weights, counts)
        adjacent = WindowCounts(data, ADJACENCY_WINDOW, decay=1)
        adjacency_scale = config.adjacency_weight * (weights @ (lengths - 1)) / (adjacent.totals.sum() or 1)
        pair_counts = np.bincount(data.items, lengths, item_count).clip(max=item_count)
        for items in self.split_items(pair_counts + 2 * ADJACENCY_WINDOW * adjacent.item_counts):
            pairs = remove_self_pairs(items, by_item[items] @ by_user + adjacency_scale * adjacent.count_pairs(items))
            pairs.data *= input_factors[items[pairs.row]] * output_factors[pairs.col]
            yield keep_largest_entries(pairs, config.neighbour_count)

    def _compute_trends(self, data: Interactions, weights: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Return each item's factor for its trend. `counts` are the smoothed sums of the entries' `weights`."""
        config = self.config
        recent_weights = weights * 0.5 ** (data.ages / config.trend_half_life)
        recent_weights /= recent_weights.mean() or 1
        recent_counts = np.bincount(data.items, recent_weights, data.shape[1]) + config.shrinkage
        return (recent_counts / counts) ** config.trend_exponent


def _build_memberships(item_metadata: Sequence[Metadata]) -> csr_array:
    """Return [items, distinct values of `categories`], with one entry for each item that has any categories."""
    columns: dict[frozenset[str], int] = {}
    item_columns = {
        item: columns.setdefault(frozenset(categories), len(columns))
        for item, metadata in enumerate(item_metadata)
        if (categories := metadata.get("categories"))
    }
    cells = np.array(list(item_columns), np.int64), np.array(list(item_columns.values()), np.int64)
    return csr_array((np.ones(len(item_columns)), cells), (len(item_metadata), max(1, len(columns))))

"""Item-to-item similarity that does not favour popular items."""

from collections.abc import Iterator
from typing import Annotated

import numpy as np
from msgspec import Meta
from scipy.sparse import coo_array, csr_array, vstack

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import MAX_HISTORY_LENGTH
from nextpick.models.common.item_features import build_content_features
from nextpick.models.common.neighbours import (
    NeighbourConfig,
    NeighbourModel,
    keep_largest_entries,
    normalize_rows,
    remove_self_pairs,
)
from nextpick.models.common.window_counts import WindowCounts
from nextpick.models.hyperparameters import NonNegative, Range, SearchSpace
from nextpick.utils.arrays import Ints, split_into_chunks

MIN_EXCESS_COUNT = 1e-3  # so that a pair that chance explains still precedes one that never occurs
LIFT_SHRINKAGE = 3  # in users
BRIDGE_COUNT = 20  # the neighbours whose own neighbours an item inherits
# An item's candidates by content are the items that weigh most in its heaviest terms. They fill a short list.
TERMS_PER_ITEM, ITEMS_PER_TERM, CONTENT_PRIOR = 5, 30, 1e-4
CONTENT_BATCH_SIZE = 10_000  # pairs

Exponent = Annotated[float, Meta(ge=0, le=10)]


class ItemSimConfig(NeighbourConfig, frozen=True):
    window: Annotated[int, Meta(ge=1, le=MAX_HISTORY_LENGTH)] = 30  # how far apart in a history two items may be
    shrinkage: NonNegative = 5.0  # in interactions, to discount rare items
    bridge_weight: NonNegative = 1.0  # of the neighbours' neighbours
    lift_power: Exponent = 2.0
    content_weight: Exponent = 4.0  # Identical metadata multiplies a similarity by e to this power.

    search_space = SearchSpace(window=Range(3, 100, log=True), shrinkage=Range(0.5, 50, log=True))


class ItemSim(NeighbourModel):
    """Items are similar if they are near each other in histories more often than their popularity explains.

    The best candidates are then weighted by the lift of the users whom the two items share, and by their metadata.
    """

    config = ItemSimConfig()

    def iter_similarities(self, data: Interactions) -> Iterator[tuple[Ints, coo_array]]:
        config, cooccurrences = self.config, _WindowCooccurrences(data, self.config)
        audiences, content = _Audiences(data), _Content(data)
        pair_counts = 2 * config.window * cooccurrences.item_counts + audiences.sizes.clip(max=data.shape[1])
        batches = self.split_items(pair_counts + BRIDGE_COUNT**2)
        # Computing the cosines twice bounds the memory.
        nearest = (keep_largest_entries(cooccurrences.compute_cosines(items), BRIDGE_COUNT) for items in batches)
        bridges = vstack(list(nearest), "csr")
        for items in batches:
            paths = config.bridge_weight * normalize_rows(bridges[items]) @ bridges
            candidates = cooccurrences.compute_cosines(items) + paths + CONTENT_PRIOR * content.find_candidates(items)
            pairs = keep_largest_entries(remove_self_pairs(items, candidates), 2 * config.neighbour_count)
            if pairs.nnz:
                pairs.data *= audiences.compute_lifts(items, pairs) ** config.lift_power
                pairs.data *= np.exp(config.content_weight * content.compute_cosines(items[pairs.row], pairs.col))
            yield items, normalize_rows(pairs.tocsr()).tocoo()


class _WindowCooccurrences:
    """Two items co-occur with the weight 1 / sqrt(distance) in each history that has both within `window`."""

    def __init__(self, data: Interactions, config: ItemSimConfig) -> None:
        self._counts = WindowCounts(data, config.window, decay=0.5)
        self.item_counts, self._totals = self._counts.item_counts, self._counts.totals
        self._fractions = self._totals / max(1, self._totals.sum())
        self._norms = np.sqrt(self._totals + config.shrinkage * self._totals.sum() / len(data))

    def compute_cosines(self, items: Ints) -> csr_array:
        """Return [batch, items] for the consecutive `items`, from what their counts have in excess of chance."""
        pairs = self._counts.count_pairs(items).tocoo()
        sources = items[pairs.row]
        excess_counts = pairs.data - self._totals[sources] * self._fractions[pairs.col]
        pairs.data = excess_counts.clip(MIN_EXCESS_COUNT) / (self._norms[sources] * self._norms[pairs.col])
        return pairs.tocsr()


class _Audiences:
    def __init__(self, data: Interactions) -> None:
        self._by_user = csr_array((np.ones(len(data)), (data.users, data.items)), data.shape)
        self._by_item = self._by_user.T.tocsr()
        self.sizes = self._by_item @ self._by_user.sum(axis=1)  # by item, the interactions of all its users

    def compute_lifts(self, items: Ints, pairs: coo_array) -> np.ndarray:
        """Return, for each entry of `pairs` [batch, items], its shared users over those that chance explains."""
        shared_counts = (self._by_item[items] @ self._by_user).sorted_indices()[pairs.row, pairs.col]
        expected_counts = self.sizes[items[pairs.row]] * self.sizes[pairs.col] / self.sizes.sum()
        return (shared_counts + LIFT_SHRINKAGE) / (expected_counts + LIFT_SHRINKAGE)


class _Content:
    def __init__(self, data: Interactions) -> None:
        self._features = build_content_features(data.item_metadata)
        self._items_by_term = keep_largest_entries(self._features.T, ITEMS_PER_TERM).tocsr()

    def find_candidates(self, items: Ints) -> csr_array:
        return abs(keep_largest_entries(self._features[items], TERMS_PER_ITEM).tocsr() @ self._items_by_term)

    def compute_cosines(self, first_items: Ints, second_items: Ints) -> np.ndarray:
        chunks = split_into_chunks(len(first_items), CONTENT_BATCH_SIZE)
        products = (self._features[first_items[rows]] * self._features[second_items[rows]] for rows in chunks)
        return np.concatenate([product.sum(axis=1) for product in products]).clip(0)

"""Item-based nearest neighbours by co-occurrence (Deshpande and Karypis 2004)."""

from collections.abc import Iterator

import numpy as np
from scipy.sparse import coo_array, csr_array

from nextpick.data.interactions import Interactions
from nextpick.models.common.neighbours import NeighbourConfig, NeighbourModel, remove_self_pairs
from nextpick.models.hyperparameters import Fraction, NonNegative, Range, SearchSpace
from nextpick.utils.arrays import Ints


class ItemKnnConfig(NeighbourConfig, frozen=True):
    shrinkage: NonNegative = 10.0  # added to the cosine's denominator, to discount pairs that few users share
    damping: Fraction = 0.5  # a user with n items has the weight n ** -damping

    search_space = SearchSpace(
        neighbour_count=Range(20, 400, log=True), shrinkage=Range(0.1, 200, log=True), damping=Range(0, 1)
    )


class ItemKnn(NeighbourModel):
    """The similarity of two items is the cosine between their sets of users."""

    config = ItemKnnConfig()

    def iter_similarities(self, data: Interactions) -> Iterator[tuple[Ints, coo_array]]:
        config, item_count, history_lengths = self.config, data.shape[1], np.diff(data.starts)[data.users]
        weights = history_lengths**-config.damping
        weights /= weights.mean()
        norms = np.sqrt(np.bincount(data.items, weights, item_count))
        by_user = csr_array((np.ones(len(data)), (data.users, data.items)), data.shape)
        by_item = csr_array((weights, (data.items, data.users)), data.shape[::-1])
        for items in self.split_items(np.bincount(data.items, history_lengths, item_count).clip(max=item_count)):
            pairs = remove_self_pairs(items, by_item[items] @ by_user)
            pairs.data /= norms[items[pairs.row]] * norms[pairs.col] + config.shrinkage
            yield items, pairs

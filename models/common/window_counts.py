"""Counts of the pairs of items that are near each other in a history."""

import numpy as np
from scipy.sparse import csr_array

from nextpick.data.interactions import Interactions
from nextpick.utils.arrays import Ints


class WindowCounts:
    """Two items co-occur with the weight distance ** -`decay` in each history that has both within `window`."""

    def __init__(self, data: Interactions, window: int, decay: float) -> None:
        self._data, self._window, self._decay, item_count = data, window, float(decay), data.shape[1]
        self.item_counts = np.bincount(data.items, minlength=item_count)
        self._entries_by_item = data.items.argsort(kind="stable")
        self._item_starts = np.append(0, self.item_counts.cumsum())
        entries, cumulative_weights = (
            np.arange(len(data)),
            np.append(0, np.arange(1, window + 1) ** -self._decay).cumsum(),
        )
        sides = entries - data.starts[data.users], data.starts[data.users + 1] - 1 - entries
        weights = sum(cumulative_weights.take(side, mode="clip") for side in sides)
        self.totals = np.bincount(data.items, weights, item_count)  # by item, the weight of all its pairs

    def count_pairs(self, items: Ints) -> csr_array:
        """Return the weights [batch, items] of the pairs of the consecutive `items`."""
        data = self._data
        entries = self._entries_by_item[self._item_starts[items[0]] : self._item_starts[items[-1] + 1]]
        distances = np.delete(np.arange(-self._window, self._window + 1), self._window)
        users, others = data.users[entries, None], entries[:, None] + distances
        rows, columns = ((data.starts[users] <= others) & (others < data.starts[users + 1])).nonzero()
        cells = data.items[entries[rows]] - items[0], data.items[others[rows, columns]]
        return csr_array((np.abs(distances[columns]) ** -self._decay, cells), (len(items), data.shape[1]))

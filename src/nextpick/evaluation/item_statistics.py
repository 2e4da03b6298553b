"""The metrics beyond accuracy that depend on which users interacted with each item in training."""

from math import nan

import numpy as np
import polars as pl
from scipy.sparse import csr_array

from nextpick.evaluation.cases import ItemTable
from nextpick.evaluation.confidence_intervals import Doubles
from nextpick.records.metadata import SideFeatures
from nextpick.utils.arrays import Ints

DIVERSITY_BATCH_SIZE = 50  # lists


class ItemStatistics:
    """Its arrays, and the `lists` [cases, k] that its methods take, use the indices of `item_table`."""

    def __init__(self, item_table: ItemTable, train: pl.DataFrame, side_features: SideFeatures) -> None:
        self.prices = np.array([side_features.items.get(item_id, {}).get("price", nan) for item_id in item_table.ids])
        pairs = train.select("item_id", pl.col("user_key").rank("dense") - 1).unique()
        items, users = item_table.get_indices(pairs["item_id"]), pairs["user_key"].to_numpy()
        self._user_counts = np.bincount(items, minlength=len(item_table.ids))
        # [items, users], with rows of unit length, so that their dot products are cosine similarities.
        shape = len(item_table.ids), users.max() + 1
        self._item_vectors = csr_array((self._user_counts[items] ** -0.5, (items, users)), shape)

    def compute_novelty(self, lists: Ints) -> Doubles:
        """Return the mean self-information of each list's items, in bits."""
        bits = np.log2(self._item_vectors.shape[1] / self._user_counts.clip(1)).astype(np.float32)
        bits[0] = 0
        lengths = np.count_nonzero(lists, axis=1)
        return bits[lists].sum(axis=1, dtype=float) / np.where(lengths > 0, lengths, nan)

    def compute_diversity(self, lists: Ints) -> Doubles:
        """Return 1 minus the mean cosine similarity of each list's pairs of items."""
        rows, ranks = np.nonzero(lists)
        indicators = csr_array((np.ones(len(rows)), (rows, lists[rows, ranks])), (len(lists), len(self.prices)))
        # The squared norm of the sum of a list's vectors is the sum of the dot products of all its ordered pairs.
        starts = range(0, len(lists), DIVERSITY_BATCH_SIZE)
        sums = (indicators[start : start + DIVERSITY_BATCH_SIZE] @ self._item_vectors for start in starts)
        squared_norms = [csr_array((each.data**2, each.indices, each.indptr), each.shape).sum(axis=1) for each in sums]
        similarity_sums = np.concatenate(squared_norms) - (self._user_counts[lists] > 0).sum(axis=1)
        lengths = np.count_nonzero(lists, axis=1)
        return 1 - similarity_sums / np.where(lengths > 1, lengths * (lengths - 1), nan)

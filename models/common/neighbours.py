"""The base of the models that store each item's nearest neighbours."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
import torch
from scipy.sparse import coo_array, csr_array, diags_array, sparray
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.features.user_history import UserHistoryBatch
from nextpick.models.base import HistoryConfig, HistoryModel
from nextpick.models.hyperparameters import Count, NonNegative
from nextpick.utils.arrays import Ints


class NeighbourConfig(HistoryConfig, frozen=True):
    neighbour_count: Count = 100
    popularity_weight: NonNegative = 1e-6
    pair_batch_size: Count = 1 << 22


class NeighbourModel(HistoryModel):
    """An item's score is the sum of its similarities to the user's items. Popularity breaks ties."""

    config = NeighbourConfig()
    neighbours: Tensor
    similarities: Tensor
    popularity: Tensor

    def __init__(self, data: Interactions, config: NeighbourConfig) -> None:
        super().__init__(data, config)
        shape = data.shape[1], min(config.neighbour_count, data.shape[1])
        self.register_buffer("neighbours", torch.zeros(shape, dtype=torch.int32))
        self.register_buffer("similarities", torch.zeros(shape))
        self.register_buffer("popularity", torch.zeros(1, data.shape[1]))

    @abstractmethod
    def iter_similarities(self, data: Interactions) -> Iterator[tuple[Ints, coo_array]]:
        """Yield batches of items, with their positive similarities [batch, items] to other items."""

    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        neighbours, similarities = np.zeros(self.neighbours.shape, np.int32), np.zeros(self.neighbours.shape)
        for items, pairs in self.iter_similarities(data):
            pairs = keep_largest_entries(pairs, neighbours.shape[1])
            cells = items[pairs.row], np.arange(pairs.nnz) - pairs.row.searchsorted(pairs.row)
            neighbours[cells], similarities[cells] = pairs.col, pairs.data
        self.neighbours.copy_(torch.from_numpy(neighbours))
        self.similarities.copy_(torch.from_numpy(similarities))
        counts = np.bincount(data.items, minlength=data.shape[1])
        self.popularity.copy_(torch.from_numpy(self.config.popularity_weight * counts / counts.max()))
        yield

    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        neighbours = torch.embedding(self.neighbours, histories.items).flatten(1).long()
        similarities = torch.embedding(self.similarities, histories.items).flatten(1)
        return self.popularity.expand(neighbours.shape[0], -1).scatter_add(1, neighbours, similarities)

    @property
    def is_sum_of_similarities(self) -> bool:
        """Whether the tables alone define the scores. It is false for a subclass that computes them otherwise."""
        names = "encode_queries", "get_item_embeddings", "score_candidates"
        return all(getattr(type(self), name) is getattr(NeighbourModel, name) for name in names)

    def get_item_embeddings(self) -> None:
        return None

    def split_items(self, pair_counts: np.ndarray) -> list[Ints]:
        """Split all item indices into batches whose `pair_counts` [items] sum to about `pair_batch_size`."""
        boundaries = np.flatnonzero(np.diff(pair_counts.cumsum() // self.config.pair_batch_size)) + 1
        return np.split(np.arange(len(pair_counts)), boundaries)


def keep_largest_entries(matrix: sparray, count: int) -> coo_array:
    """Return the `count` largest entries of each row of `matrix`, sorted by row and then by descending value."""
    matrix = matrix.tocoo()
    # The scaled values span less than 1, so one key sorts by both.
    order = np.argsort(matrix.row - matrix.data / np.float64(4 * np.abs(matrix.data).max(initial=1)), kind="stable")
    rows = matrix.row[order]
    kept = order[np.arange(len(rows)) - rows.searchsorted(rows) < count]
    return coo_array((matrix.data[kept], (matrix.row[kept], matrix.col[kept])), matrix.shape)


def normalize_rows(matrix: csr_array) -> csr_array:
    """Scale each row of `matrix` that has any entries to a sum of 1."""
    return diags_array(1 / matrix.sum(axis=1).clip(1e-12)) @ matrix


def remove_self_pairs(items: Ints, matrix: sparray) -> coo_array:
    """Return `matrix` [batch, items] without the entry of each of `items` [batch] with itself."""
    matrix = matrix.tocoo()
    kept = items[matrix.row] != matrix.col
    return coo_array((matrix.data[kept], (matrix.row[kept], matrix.col[kept])), matrix.shape)

"""The interaction matrix by user or by item, and ways to split rows into batches of a bounded size."""

from collections.abc import Iterator
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from nextpick.data.interactions import Interactions
from nextpick.models.common.sparse_batch import SampledBatch
from nextpick.utils.arrays import Floats, Ints

MAX_PADDED_CELLS = 1 << 13
SAMPLED_BATCH_ROWS, SAMPLED_BATCH_ENTRIES = 256, 8192
MIN_SAMPLED_BATCHES = 12  # in an epoch; a small dataset gets smaller batches
# An autoencoder's step costs as much as the matrix has columns, so a long epoch gets larger batches instead of more.
ROW_BATCH_SIZE, MIN_ROW_BATCHES, MAX_ROW_BATCHES = 128, 8, 48


class SparseMatrix:
    """Compressed sparse rows that keep the order of each row's entries. Row 0 and column 0 are padding."""

    def __init__(self, rows: Ints, columns: Ints, values: Floats, shape: tuple[int, int]) -> None:
        order = rows.argsort(kind="stable")
        self.columns, self.values, self.shape = columns[order], values[order].astype(np.float32), shape
        self.row_lengths = np.bincount(rows, minlength=shape[0])
        self.row_starts = self.row_lengths.cumsum() - self.row_lengths
        self.column_counts = np.bincount(columns, minlength=shape[1])

    @classmethod
    def group_by_user(cls, data: Interactions, values: Floats | None = None) -> Self:
        """`values` [entries], if given, replace `data.values`."""
        return cls(data.users, data.items, data.values if values is None else values, data.shape)

    @classmethod
    def group_by_item(cls, data: Interactions, values: Floats | None = None) -> Self:
        return cls(data.items, data.users, data.values if values is None else values, data.shape[::-1])

    def compute_log_odds(self, negatives_per_entry: float) -> Tensor:
        """Return each column's log odds against uniform negatives, which is the initial bias for a logistic loss."""
        counts = self.column_counts + 1
        return torch.from_numpy(np.log(counts / counts.mean() / negatives_per_entry).astype(np.float32))

    def iter_padded_rows(self, device: torch.device) -> Iterator[list[Tensor]]:
        """Yield each nonempty row once, as row indices [batch] with their columns and values [batch, any]."""
        for rows in group_by_length(np.flatnonzero(self.row_lengths), self.row_lengths):
            offsets = np.arange(self.row_lengths[rows].max())
            is_entry = offsets < self.row_lengths[rows, None]
            entries = (self.row_starts[rows, None] + offsets) * is_entry
            arrays = rows, self.columns[entries] * is_entry, self.values[entries] * is_entry
            yield [torch.from_numpy(array).to(device) for array in arrays]

    def make_batches(
        self, rng: np.random.Generator, device: torch.device, negative_count: int = 0
    ) -> Iterator[SampledBatch]:
        """Yield one shuffled epoch of the nonempty rows. Each batch also gets `negative_count` random columns."""
        order = rng.permutation(np.flatnonzero(self.row_lengths))
        costs = np.maximum(self.row_lengths[order] / SAMPLED_BATCH_ENTRIES, 1 / SAMPLED_BATCH_ROWS)
        batch_count = max(MIN_SAMPLED_BATCHES, round(costs.sum()))
        batch_indices = ((costs.cumsum() - costs / 2) / costs.sum() * batch_count).astype(np.int64)
        negative_count = min(negative_count, column_count := self.shape[1] - 1)
        probabilities = 1 - (1 - negative_count / column_count) * (1 - 1 / batch_count) ** self.column_counts
        for row_ids in np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1) if len(order) else []:
            lengths = self.row_lengths[row_ids]
            rows = np.arange(len(row_ids)).repeat(lengths)
            entries = np.arange(len(rows)) + (self.row_starts[row_ids] - lengths.cumsum() + lengths)[rows]
            negatives = 1 + rng.choice(column_count, negative_count, replace=False)
            column_ids, columns = np.unique(np.concatenate([self.columns[entries], negatives]), return_inverse=True)
            columns = columns[: len(entries)]
            fractions = np.bincount(columns, minlength=len(column_ids)) / self.column_counts[column_ids].clip(1)
            statistics = (array.astype(np.float32) for array in (fractions, probabilities[column_ids]))
            arrays = rows, columns, self.values[entries], row_ids, column_ids, *statistics
            yield SampledBatch(len(row_ids), *(torch.from_numpy(array).to(device) for array in arrays))


def compute_mean_degree(data: Interactions) -> float:
    """Return the geometric mean of the entries per user and the entries per item. L2 weights grow with it."""
    return max(1, len(data)) / max(1, len(np.unique(data.users)) * len(np.unique(data.items))) ** 0.5


def group_by_length(rows: Ints, lengths: Ints, max_batch_size: int = MAX_PADDED_CELLS) -> Iterator[Ints]:
    """Yield `rows` in batches of similar length, which need little padding. `lengths` is indexed by row."""
    rows = rows[np.argsort(-lengths[rows], kind="stable")]
    while len(rows):
        batch_size = np.clip(MAX_PADDED_CELLS // max(1, lengths[rows[0]]), 1, max_batch_size)
        yield rows[:batch_size]
        rows = rows[batch_size:]


def find_nonempty_rows(matrix: csr_array) -> Ints:
    return np.flatnonzero(np.diff(matrix.indptr))


def binarize_matrix(matrix: csr_array) -> csr_array:
    return csr_array((np.ones(matrix.nnz, np.float32), matrix.indices, matrix.indptr), matrix.shape)


def make_row_batches(matrix: csr_array, rng: np.random.Generator) -> Iterator[Ints]:
    """Yield one shuffled epoch of the indices of the nonempty rows of `matrix`."""
    rows = rng.permutation(find_nonempty_rows(matrix))
    batch_count = np.clip(len(rows) // ROW_BATCH_SIZE, MIN_ROW_BATCHES, MAX_ROW_BATCHES)
    return (batch for batch in np.array_split(rows, batch_count) if len(batch))

"""A batch of sparse rows as the input of a network, which never has to densify it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor, nn


@dataclass(frozen=True)
class SparseBatch:
    """The entries in coordinate format, sorted by row. Each tensor is [entries]."""

    row_count: int
    rows: Tensor
    columns: Tensor
    values: Tensor

    @staticmethod
    def from_csr(matrix: csr_array, device: torch.device) -> SparseBatch:
        entries = matrix.tocoo()
        arrays = entries.row.astype(np.int64), entries.col.astype(np.int64), entries.data.astype(np.float32)
        return SparseBatch(matrix.shape[0], *(torch.from_numpy(array).to(device) for array in arrays))

    def __matmul__(self, embeddings: Tensor) -> Tensor:
        return self.sum_embeddings(embeddings, self.values)

    def sum_embeddings(self, embeddings: Tensor, weights: Tensor) -> Tensor:
        """Sum each row's `embeddings` [columns, dim], weighted by `weights` [entries], to [row_count, dim]."""
        offsets = torch.searchsorted(self.rows, torch.arange(self.row_count, device=self.rows.device))
        return nn.functional.embedding_bag(self.columns, embeddings, offsets, mode="sum", per_sample_weights=weights)

    def pool_embeddings(self, embeddings: Tensor, weights: Tensor) -> Tensor:
        """Like `sum_embeddings`, but divide by the root of the count of each row's nonzero `weights`."""
        return self.sum_embeddings(embeddings, weights) * self.sum_by_row((weights != 0).float()).clamp(min=1).rsqrt()

    def sum_by_row(self, values: Tensor) -> Tensor:
        """Sum `values` [entries] to [row_count, 1]."""
        return values.new_zeros(self.row_count).index_add_(0, self.rows, values)[:, None]

    def sample_mask(self, keep_rate: float) -> Tensor:
        """Return [entries] floats that are 1 with probability `keep_rate`, and otherwise 0."""
        return (torch.rand_like(self.values) < keep_rate).float()

    def drop_entries(self, rate: float, row_rate: float = 0) -> Self:
        """Drop a fraction `rate` of the entries and `row_rate` of the rows, and normalize what remains."""
        kept = torch.rand_like(self.values) >= rate
        kept &= (torch.rand(self.row_count, device=kept.device) >= row_rate)[self.rows]
        return replace(self, rows=self.rows[kept], columns=self.columns[kept], values=self.values[kept]).l2_normalize()

    def l2_normalize(self) -> Self:
        squared_norms = self.sum_by_row(self.values.square())[:, 0]
        return replace(self, values=self.values * squared_norms.clamp(min=1e-12).rsqrt()[self.rows])


@dataclass(frozen=True)
class SampledBatch(SparseBatch):
    """Some rows of a matrix, restricted to the columns of their entries and to sampled negative columns."""

    row_ids: Tensor  # [row_count]: the row of the matrix that each value of `rows` stands for
    column_ids: Tensor  # [columns]: likewise for `columns`; distinct
    column_fractions: Tensor  # [columns]: the fraction of each column's entries that this batch holds
    column_probabilities: Tensor  # [columns]: the probability that a batch like this includes each column

    def to_dense(self, values: Tensor) -> Tensor:
        """Scatter `values` [entries] into zeros of [row_count, columns]."""
        return values.new_zeros(self.row_count, len(self.column_ids)).index_put_((self.rows, self.columns), values)

    def is_unobserved(self, rows: Tensor, columns: Tensor) -> Tensor:
        return ~self.to_dense(torch.ones_like(self.values, dtype=torch.bool))[rows, columns]

    def sample_targets(self, rate: float) -> tuple[Tensor, Tensor, Tensor]:
        """Draw a fraction `rate` of the entries. Return the others' mask, and the drawn rows and columns [any, 1]."""
        input_mask = self.sample_mask(1 - rate)
        targets = (input_mask == 0).nonzero()
        return input_mask, self.rows[targets], self.columns[targets]

    def sample_negatives(self, row_count: int, count: int) -> Tensor:
        """Return [row_count, count] columns, distributed as uniform draws from all columns of the matrix would be."""
        cumulative = (1 / self.column_probabilities).cumsum(0)
        draws = cumulative[-1] * torch.rand(row_count, count, device=cumulative.device)
        return torch.searchsorted(cumulative[:-1], draws)

    def compute_l2_penalty(self, embeddings: Tensor) -> Tensor:
        """Weight the squared norms of `embeddings` [columns, dim], so that an epoch sums to that of the whole table."""
        return self.column_fractions @ (embeddings * embeddings).sum(1)

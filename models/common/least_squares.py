"""Weighted matrix factorisation (Hu, Koren and Volinsky 2008): the alternating update, and the fold-in.

Both minimise, for each row u,  Σ_j c_j (r_j - u·v_j)² + l2_weight ‖u - prior‖².
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from nextpick.data.interactions import Interactions
from nextpick.models.common.sparse_matrix import SparseMatrix, compute_mean_degree

EPSILON = 1e-12
UPDATE_ITERATIONS = 3  # each row starts from its current value, so a few per epoch converge as exact solves do


class Objective(NamedTuple):
    """If `unobserved_weight` is 0, only entries count: their values are the targets r, and c is 1.

    Otherwise an entry's value is its confidence c and r is 1, and every other cell has c = `unobserved_weight`, r = 0.
    """

    l2_weight: float
    unobserved_weight: float = 0

    def compute_whitening(self, fixed_factors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the basis in which the term of the normal equations that all rows share is I, and its inverse."""
        shared_term = self.unobserved_weight * (fixed_factors[1:].T @ fixed_factors[1:]).double()
        shared_term.diagonal().add_(self.l2_weight)
        root = torch.linalg.cholesky_ex(shared_term).L.T  # does not raise on NaN, which `require_finite` reports
        return torch.linalg.inv_ex(root).inverse.float(), root.float()


def create_implicit_objective(data: Interactions) -> Objective:
    """The sparser `data` is, the less an empty cell means; the longer its rows are, the more noise they sum."""
    mean_degree = compute_mean_degree(data)
    density = mean_degree**2 / max(1, len(data))
    return Objective(mean_degree**0.5, min(0.5, density**0.5))


@torch.no_grad()
def update_factors(
    factors: Tensor, fixed_factors: Tensor, matrix: SparseMatrix, objective: Objective, prior: Tensor | None = None
) -> None:
    """Fit `factors` [rows, dim] in place, given `fixed_factors` [columns, dim]. `prior` is shaped like `factors`."""
    basis, inverse_basis = objective.compute_whitening(fixed_factors)
    whitened = fixed_factors @ basis
    whitened[0] = 0
    initial = factors @ inverse_basis.T
    # The prior alone determines a row that has no entries.
    solutions = torch.zeros_like(factors) if prior is None else objective.l2_weight * prior @ basis
    for rows, columns, values in matrix.iter_padded_rows(factors.device):
        vectors = nn.functional.embedding(columns, whitened)
        weights = values[:, None] - objective.unobserved_weight if objective.unobserved_weight else None
        rhs = values[:, None] @ vectors + solutions[rows, None]
        solutions[rows] = _solve_system(vectors, weights, rhs, UPDATE_ITERATIONS, initial[rows, None])[:, 0]
    factors.copy_(solutions @ basis.T)
    factors[0] = 0


class FoldIn(nn.Module):
    """Computes a user's factors from their history alone, in a form that exports to ONNX, which has no solver.

    A history of fewer than `iteration_count` items is solved exactly. Each iteration makes an export take longer.
    """

    whitened_items: Tensor
    basis: Tensor
    l2_weight: Tensor
    unobserved_weight: Tensor

    def __init__(self, item_count: int, dim: int, iteration_count: int) -> None:
        super().__init__()
        self.iteration_count, self.is_implicit = iteration_count, False
        self.register_buffer("l2_weight", torch.ones(1))
        self.register_buffer("unobserved_weight", torch.zeros(1))
        self.register_buffer("whitened_items", torch.zeros(item_count, dim))
        self.register_buffer("basis", torch.eye(dim))

    @torch.no_grad()
    def set_item_factors(self, item_factors: Tensor, objective: Objective) -> None:
        self.is_implicit = objective.unobserved_weight > 0
        self.l2_weight.fill_(objective.l2_weight)
        self.unobserved_weight.fill_(objective.unobserved_weight)
        self.basis.copy_(objective.compute_whitening(item_factors)[0])
        self.whitened_items[1:] = item_factors[1:] @ self.basis

    def forward(self, items: Tensor, values: Tensor, prior: Tensor | None = None) -> Tensor:
        """Map `items` and `values` [batch, any], and optionally a `prior` [batch, dim], to factors [batch, dim]."""
        vectors, values = nn.functional.embedding(items, self.whitened_items), values.unsqueeze(1)
        weights, rhs = values - self.unobserved_weight if self.is_implicit else None, values @ vectors
        if prior is not None:
            rhs = rhs + (self.l2_weight * prior @ self.basis)[:, None]
        return _solve_system(vectors, weights, rhs, self.iteration_count).squeeze(1) @ self.basis.T


def _solve_system(
    vectors: Tensor, weights: Tensor | None, rhs: Tensor, iteration_count: int, initial: Tensor | None = None
) -> Tensor:
    """Run conjugate gradients on (I + Vᵀ diag(weights) V) x = rhs, where x and `rhs` are [batch, 1, dim]."""
    transposed = vectors.transpose(1, 2)

    def apply_matrix(x: Tensor) -> Tensor:
        scores = x @ transposed
        return x + (scores if weights is None else scores * weights) @ vectors

    solution = torch.zeros_like(rhs) if initial is None else initial
    direction = residual = rhs if initial is None else rhs - apply_matrix(initial)
    error = (residual * residual).sum(2, keepdim=True)
    for iteration in range(1, iteration_count + 1):
        product = apply_matrix(direction)
        step_size = error / (direction * product).sum(2, keepdim=True).clamp(min=EPSILON)
        solution = solution + step_size * direction
        if iteration < iteration_count:
            residual = residual - step_size * product
            previous_error, error = error.clamp(min=EPSILON), (residual * residual).sum(2, keepdim=True)
            direction = residual + error / previous_error * direction
    return solution

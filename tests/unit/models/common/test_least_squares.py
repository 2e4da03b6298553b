from dataclasses import replace

import numpy as np
import pytest
import torch

from nextpick.models.common.least_squares import FoldIn, Objective, update_factors
from nextpick.models.common.sparse_matrix import SparseMatrix
from nextpick.models.common.validation import get_histories
from tests.support.history_models import fit_model, get_positive_ratings, score_users
from tests.support.synthetic_histories import (
    ITEM_COUNT,
    generate_group_ratings,
)

OBJECTIVES = [Objective(2.0), Objective(0.5, unobserved_weight=0.05)]


def solve_exactly(data, items, objective, priors):
    values, items = data.to_matrix().toarray()[:, 1:], items[1:].double().numpy()
    weights, targets = values > 0, values
    if objective.unobserved_weight:
        weights, targets = np.where(values > 0, values, objective.unobserved_weight), values > 0
    lhs = np.einsum("ui,ia,ib->uab", weights, items, items) + objective.l2_weight * np.eye(items.shape[1])
    rhs = (weights * targets) @ items + objective.l2_weight * priors.numpy()
    return np.linalg.solve(lhs, rhs[..., None])[1:, :, 0]


def generate_problem():
    """Return interactions in which user 3 has no entries, item factors, and user priors."""
    torch.manual_seed(0)
    data = generate_group_ratings().select_entries(generate_group_ratings().users != 3)
    return data, 0.3 * torch.randn(ITEM_COUNT + 1, 16), torch.randn(data.shape[0], 16)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_updates_converge_to_the_exact_solution(objective):
    data, items, priors = generate_problem()
    factors = torch.zeros_like(priors)
    for _ in range(10):
        update_factors(factors, items, SparseMatrix.group_by_user(data), objective, priors)
    np.testing.assert_allclose(factors[1:], solve_exactly(data, items, objective, priors), atol=2e-3)


@pytest.mark.parametrize("objective", OBJECTIVES)
def test_fold_in_equals_the_exact_solution(objective):
    data, items, priors = generate_problem()
    fold_in = FoldIn(ITEM_COUNT + 1, 16, iteration_count=16)
    fold_in.set_item_factors(items, objective)
    histories = get_histories(data, np.arange(1, data.shape[0]), items.device)
    factors = fold_in(histories.items, histories.values, priors[1:])
    np.testing.assert_allclose(factors, solve_exactly(data, items, objective, priors), atol=2e-3)


def test_serving_iterations_of_als_approximate_the_exact_solution():
    data = get_positive_ratings()
    model = fit_model("als", data)
    items, objective = (
        model.item_factors,
        Objective(float(model.fold_in.l2_weight), float(model.fold_in.unobserved_weight)),
    )
    binary, priors = replace(data, values=np.ones_like(data.values)), torch.zeros(data.shape[0], items.shape[1])
    expected = solve_exactly(binary, items, objective, priors) @ items.numpy().T
    np.testing.assert_allclose(score_users(model, data, range(1, data.shape[0])), expected, atol=0.01)

import numpy as np
import pytest
import torch

from nextpick.models.common.sparse_matrix import SparseMatrix
from tests.support.synthetic_histories import ITEM_COUNT, build_interactions, generate_group_ratings


def make_epoch():
    matrix = SparseMatrix.group_by_user(generate_group_ratings())
    return matrix.make_batches(np.random.default_rng(0), torch.device("cpu"), negative_count=5)


def test_epoch_holds_every_entry_once():
    dense = torch.zeros(generate_group_ratings().shape)
    for batch in make_epoch():
        dense[batch.row_ids[:, None], batch.column_ids] += batch.to_dense(batch.values)
    np.testing.assert_array_equal(dense, generate_group_ratings().to_matrix().toarray())


def test_l2_penalties_of_an_epoch_sum_to_the_squared_norm():
    table = torch.randn(ITEM_COUNT + 1, 3)
    penalty = sum(batch.compute_l2_penalty(table[batch.column_ids]) for batch in make_epoch())
    assert float(penalty) == pytest.approx(float(table[1:].square().sum()), rel=1e-4)


def test_negatives_are_uniform_although_batches_favour_popular_items():
    torch.manual_seed(0)
    matrix, rng = SparseMatrix.group_by_user(build_interactions([[1, 2, 3, 4]] * 120)), np.random.default_rng(0)
    batches = [batch for _ in range(10) for batch in matrix.make_batches(rng, torch.device("cpu"), negative_count=20)]
    negatives = torch.cat([batch.column_ids[batch.sample_negatives(100, 1)] for batch in batches])
    assert float((negatives <= 4).float().mean()) == pytest.approx(4 / ITEM_COUNT, abs=0.01)

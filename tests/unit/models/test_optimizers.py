import torch

from nextpick.models.layers import gather_rows
from nextpick.models.optimizers import Adam, RowWiseAdam


def test_sparse_steps_equal_dense_steps():
    sparse, dense = (torch.ones(4, 2, requires_grad=True) for _ in range(2))
    rows = torch.tensor([1, 3, 1])
    for table, read_rows in (sparse, gather_rows), (dense, torch.embedding):
        optimizer = Adam([table])
        for _ in range(20):
            optimizer.minimize_loss((read_rows(table, rows) - rows[:, None] / 4).square().sum(), 0.05)
    torch.testing.assert_close(sparse, dense)
    assert (sparse[rows] < 0.95).all()


def test_row_wise_adam_corrects_bias_by_each_rows_update_count():
    table = torch.zeros(3, 2)
    optimizer = RowWiseAdam([table])
    for rows in [1], [1], [1, 2]:
        optimizer.update_rows(table, torch.tensor(rows), torch.full((len(rows), 2), 5.0), 0.1)
    torch.testing.assert_close(table[:, 0], torch.tensor([0, -0.3, -0.1]))

"""`itemprob` on orders whose best companions are known."""

from dataclasses import replace

import numpy as np
import torch

from tests.support.history_models import fit_model
from tests.support.synthetic_histories import build_interactions


def build_orders(*orders):
    data = build_interactions([np.array(order) for order in orders])
    return replace(data, ages=np.zeros_like(data.ages))


def test_small_order_outweighs_several_huge_ones():
    assert fit_model("itemprob", build_orders([1, 2], *[[1, *range(3, 40)]] * 3)).neighbours[1, 0] == 2


def test_nearby_lines_of_a_large_order_rank_first():
    assert {*fit_model("itemprob", build_orders(range(1, 40))).neighbours[20, :2].tolist()} == {19, 21}


def test_trending_companion_ranks_first():
    data = build_orders([1, 2], [1, 3])
    assert fit_model("itemprob", replace(data, ages=np.float32([1, 1, 0, 0]))).neighbours[1, :2].tolist() == [3, 2]


def test_single_item_orders_give_no_neighbours():
    assert not fit_model("itemprob", build_orders([1], [2])).neighbours.any()


def test_batch_size_has_no_effect():
    data = build_orders([1, 2, 3], [2, 4], [5, 1, 4, 6])
    whole, batched = fit_model("itemprob", data), fit_model("itemprob", data, pair_batch_size=1)
    torch.testing.assert_close(batched.state_dict(), whole.state_dict())

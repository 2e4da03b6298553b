from math import log2

import numpy as np
import pytest

from nextpick.utils.ranking import compute_ndcg


@pytest.mark.parametrize(
    ("is_hit", "relevant_count", "expected"),
    [
        ([True, False, False], 1, 1),
        ([False, False, True], 1, 0.5),
        ([True, False, False], 2, 1 / (1 + 1 / log2(3))),
        ([True, True, True], 10, 1),
        ([False, False, False], 0, 0),
    ],
)
def test_ndcg_divides_by_ideal_gain_at_list_length(is_hit, relevant_count, expected):
    assert compute_ndcg(np.array([is_hit]), np.array([relevant_count])) == pytest.approx([expected])

"""The one definition of NDCG, which validation, ensemble weights and `evaluate` share."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from nextpick.utils.arrays import Mask


def compute_ndcg(is_hit: Mask, relevant_counts: ArrayLike) -> NDArray[np.float64]:
    """Return the NDCG@k [batch] of lists whose relevant entries `is_hit` [batch, k] marks, best rank first.

    `relevant_counts` [batch] includes the relevant items that a list lacks. A row with none scores 0.
    """
    discounts = 1 / np.log2(np.arange(2, is_hit.shape[1] + 2))
    ideal_gains = discounts.cumsum()[np.clip(relevant_counts, 1, len(discounts)).astype(np.int64) - 1]
    return is_hit @ discounts / ideal_gains

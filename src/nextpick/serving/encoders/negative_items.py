"""Rocchio feedback: a visitor's negative items count against similar items, with no training on negative events."""

from math import inf

import numpy as np

from nextpick.serving.retrieval.fixed_point import ItemEmbeddings, to_float32
from nextpick.utils.arrays import Floats, Ints

# The most that is subtracted from a query embedding, as a fraction of its norm: for each negative item, and in all.
ITEM_WEIGHT, MAX_WEIGHT = 0.4, 0.8
MAX_NEGATIVE_ITEMS = 50  # the newest; older ones are still withheld
MEAN_SAMPLE_SIZE = 4096  # items


class ItemEmbeddingFeedback:
    """The negative-item methods of a `QueryEncoder` whose queries lie in the space of its item embeddings."""

    def __init__(self, item_embeddings: ItemEmbeddings) -> None:
        self._item_embeddings = item_embeddings
        sample = item_embeddings[1 :: 1 + len(item_embeddings) // MEAN_SAMPLE_SIZE]
        self._mean_embedding = to_float32(sample).sum(axis=0) / max(1, len(sample))

    def encode_negative_items(self, item_indices: Ints) -> Floats:
        """Return the sum of the items' embeddings, less the mean embedding, which every item resembles."""
        embeddings = np.zeros((len(item_indices), len(self._mean_embedding)), np.float32)
        for column in item_indices.T:
            rows = column.nonzero()[0]
            embeddings[rows] += to_float32(self._item_embeddings.take(column[rows], axis=0)) - self._mean_embedding
        return embeddings

    def subtract_negative_items(self, embeddings: Floats, negative_embeddings: Floats, item_indices: Ints) -> Floats:
        embeddings, repeat_biases = np.hsplit(embeddings, [negative_embeddings.shape[1]])
        moved = subtract_negative_embeddings(embeddings, negative_embeddings, item_indices, max_scale=inf)
        return np.hstack([moved, repeat_biases])


def subtract_negative_embeddings(
    embeddings: Floats, negative_embeddings: Floats, item_indices: Ints, max_scale: float
) -> Floats:
    """Return `embeddings` minus at most `max_scale` times `negative_embeddings`, which encode `item_indices`."""
    norms, negative_norms = np.linalg.norm(embeddings, axis=1), np.linalg.norm(negative_embeddings, axis=1)
    return embeddings - negative_embeddings * compute_negative_scales(norms, negative_norms, item_indices, max_scale)


def compute_negative_scales(norms: Floats, negative_norms: Floats, item_indices: Ints, max_scale: float) -> Floats:
    """Return [batch, 1] multiples of the encodings of `item_indices` to subtract from queries of these `norms`."""
    weights = np.minimum(ITEM_WEIGHT * np.count_nonzero(item_indices, axis=1), MAX_WEIGHT)
    return np.minimum(weights * norms / np.maximum(negative_norms, 1e-12), max_scale)[:, None].astype(np.float32)

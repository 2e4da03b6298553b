"""The list of a visitor whose only signals are negative: popular items, except those like the negative ones."""

from collections.abc import Iterable
from itertools import islice

import numpy as np

from nextpick.serving.batches import FALLBACK_MODEL
from nextpick.serving.ensemble import EncodedQueryBatch
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.reranking.reranker import CandidateBatch

POPULAR_ITEM_COUNT = 100  # that are considered, beyond the length of the list
REFERENCE_ITEM_COUNT = 100  # spread over the catalogue, to give similarity a scale
MAX_SIMILARITY = 0.75  # in standard deviations above the mean of the reference items


def add_dissimilar_candidates(
    candidates: CandidateBatch,
    release: LoadedRelease,
    encoded: EncodedQueryBatch,
    backfill: Iterable[tuple[str, float]],
) -> None:
    """Fill the empty rows of `candidates` that have negative items from `backfill`, the eligible popular items."""
    item_indices, scores = candidates.scored
    negatives, depth = encoded.negatives, item_indices.shape[1]
    if not negatives or not len(selected := np.flatnonzero(item_indices[negatives.rows, 0] == 0)):
        return
    popular = dict(islice(backfill, depth + POPULAR_ITEM_COUNT))
    popular_items = release.index.get_item_indices(list(popular))
    reference_items = np.linspace(1, len(release.item_ids) - 1, REFERENCE_ITEM_COUNT).astype(np.int64)
    embeddings = [each[selected] for each in negatives.embeddings]
    similarities = release.ensemble.compute_similarities(embeddings, popular_items, reference_items)
    popularity = np.sort(np.fromiter(popular.values(), np.float32))[::-1]
    dissimilar_masks = (similarities <= MAX_SIMILARITY) & (popular_items > 0)
    for row, is_dissimilar in zip(negatives.rows[selected].tolist(), dissimilar_masks, strict=True):
        # For arrays this short, a broadcast comparison is several times faster than `np.isin`.
        is_allowed = is_dissimilar & (popular_items != encoded.excluded_items[row, :, None]).all(axis=0)
        ranks = is_allowed.nonzero()[0][:depth]
        item_indices[row, : len(ranks)], scores[row, : len(ranks)] = popular_items[ranks], popularity[ranks]
        candidates.models[row] = FALLBACK_MODEL

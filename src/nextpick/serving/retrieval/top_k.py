"""Top-k selection over a score for every item."""

from typing import Any

import numpy as np
from numba import boolean, float32, int32, int64
from numpy.typing import NDArray

from nextpick.serving.retrieval.kernels import CACHE_LINE_WORDS, append_eligible_items
from nextpick.utils.arrays import Int32s, Mask
from nextpick.utils.jit import compile_eagerly, readonly_array

MIN_BLOCK_COUNT = 144  # not a power of two, or the items of a group would all map to the same few cache sets
MAX_SQUARED_COUNT_PER_ITEM = 10  # above it, partitioning all scores is faster
_SCORE_TYPES = int32, float32


def select_top_k(scores: NDArray[Any], excluded_items: Int32s, eligible: Mask, count: int, min_score: Any) -> Int32s:
    """Return each row's `count` best eligible items, unordered and padded with 0. Every score exceeds `min_score`."""
    if count**2 <= MAX_SQUARED_COUNT_PER_ITEM * len(eligible):
        return _select_by_blocks(scores, excluded_items, eligible, count, min_score)
    top_items = np.zeros((len(scores), count), np.int32)
    for row, row_scores in enumerate(scores):
        row_scores = np.where(eligible, row_scores, scores.dtype.type(min_score))
        row_scores[excluded_items[row]] = min_score
        items = row_scores.argpartition(-min(count, len(row_scores)))[-count:]
        top_items[row, : len(items)] = items * (row_scores[items] > min_score)
    return top_items


@compile_eagerly(*((readonly_array(t, 1), readonly_array(boolean, 1), t, t[::1]) for t in _SCORE_TYPES))
def _compute_maxima(values: NDArray[Any], eligible: Mask, min_score: Any, maxima: NDArray[Any]) -> None:
    """Write each group's largest eligible value to `maxima`. Value i is in group i mod len(maxima)."""
    # Unsigned indices remove the wraparound checks that prevent vectorization.
    size, group_count = np.uint64(len(values)), np.uint64(len(maxima))
    for group in range(group_count):
        maxima[group] = min_score
    for start in range(np.uint64(0), size, group_count):
        for group in range(min(group_count, size - start)):
            value, is_eligible = values[start + group], eligible[start + group]
            maxima[group] = max(maxima[group], value if is_eligible else min_score)


@compile_eagerly(*((readonly_array(t, 1), t, int64, readonly_array(int32, 1), int32[::1]) for t in _SCORE_TYPES))
def _expand_groups(values: NDArray[Any], threshold: Any, group_count: int, groups: Int32s, buffer: Int32s) -> Int32s:
    """Return the members of `groups` whose value is at least `threshold`, as a view of `buffer`."""
    count = np.uint64(0)
    for member in groups:
        while member < len(values):
            buffer[count] = member
            count += np.uint64(values[np.uint64(member)] >= threshold)
            member += group_count
    return buffer[:count]


@compile_eagerly(*((readonly_array(t), readonly_array(int32), boolean[::1], int64, t) for t in _SCORE_TYPES))
def _select_by_blocks(
    scores: NDArray[Any], excluded_items: Int32s, eligible: Mask, count: int, min_score: Any
) -> Int32s:
    """Implement `select_top_k` in one pass over the scores, and in time that is quadratic in `count`."""
    # Items form groups, and groups form blocks. Only those with the highest maxima are expanded.
    block_count = max(MIN_BLOCK_COUNT, 4 * count + CACHE_LINE_WORDS)
    group_count = block_count * int(1 + (len(eligible) / block_count) ** 0.5)
    group_maxima, block_maxima = np.empty(group_count, scores.dtype), np.empty(block_count, scores.dtype)
    all_groups, buffers = np.ones(group_count, np.bool_), np.empty((3, max(group_count, len(eligible)) + 1), np.int32)
    top_items, top_scores = np.zeros((len(scores), count), np.int32), np.empty(count, scores.dtype)
    cleared_items = np.empty(excluded_items.shape[1], np.int32)
    for row in range(len(scores)):
        cleared_count = append_eligible_items(excluded_items, row, eligible, cleared_items, 0)
        _compute_maxima(scores[row], eligible, min_score, group_maxima)
        _compute_maxima(group_maxima, all_groups, min_score, block_maxima)
        # Each maximum is the score of some item, so the k-th best item scores at least the k-th best maximum.
        threshold = min_score
        for maximum in block_maxima:
            rank = np.int32(0)
            for other in range(len(block_maxima)):
                rank = np.int32(rank + np.int32(block_maxima[other] >= maximum))
            threshold = max(threshold, maximum if rank >= count else min_score)
        blocks = _expand_groups(block_maxima, threshold, 1, np.zeros(1, np.int32), buffers[0])
        groups = _expand_groups(group_maxima, threshold, block_count, blocks, buffers[1])
        selected_count = lowest = 0
        for item in _expand_groups(scores[row], threshold, group_count, groups, buffers[2]):
            if eligible[item] and (selected_count < count or scores[row, item] > top_scores[lowest]):
                index = selected_count if selected_count < count else lowest
                top_items[row, index], top_scores[index] = item, scores[row, item]
                selected_count += 1
                for other in range(count if selected_count >= count else 0):
                    lowest = other if top_scores[other] < top_scores[lowest] else lowest
        for index in range(cleared_count):
            eligible[cleared_items[index]] = True
    return top_items

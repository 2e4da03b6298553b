"""Search of a large catalogue through 2-bit codes, because reading its 8-bit table takes too long.

The codes are stored by dimension, and a query reads only the dimensions in which it is largest: a sixth of the bytes
of the 8-bit table. Embeddings have unit length, with a bias as their last column, whose code has 8 bits.
"""

from math import ceil, inf

import numpy as np
from numba import float32, int16, int64, uint8, uint16
from numpy.typing import NDArray

from nextpick.serving.retrieval import kernels
from nextpick.serving.retrieval.brute_force import BruteForceSearch
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly, readonly_array

type UInt16s = NDArray[np.uint16]

# Item i of a block is in word i % BLOCK_WORDS, at lane i // BLOCK_WORDS. A block's estimates stay in the L2 cache.
BLOCK_WORDS = 8224  # not a power of two, or the lanes would all map to the same few cache sets
BLOCK_SIZE = 8 * BLOCK_WORDS
GROUP_SIZE = 5  # dimensions that share a weight, because the sum of five codes fits in 4 bits
MAX_CODE, MAX_BIAS_CODE = 3, 255
MAX_ESTIMATE = 60_000  # leaves room in 16 bits for the rounding of the weights
READ_FRACTION = 0.625  # of the dimensions; they have about 97% of a query's squared norm
SAMPLE_STRIDE = 127  # Means, deviations and thresholds are estimated from one item in this many.

CANDIDATE_FACTORS = 24, 72  # times the list length: at the first attempt, and if that may have missed items
MIN_LIST_LENGTH = 100  # A shorter list takes as many candidates as one of this length.
MAX_CANDIDATE_FRACTION = 0.2  # of the items; beyond it, the fallback is faster
# An attempt is accepted if at most this fraction of its list comes from the half of its candidates with the lower
# estimates. The items that it missed have lower estimates still, and are about a third as many.
MAX_LOWER_HALF_FRACTION = 0.04

_NO_ITEMS, _NO_BOOSTS = np.zeros((1, 0), np.int32), np.zeros((1, 0), np.float32)


class QuantizedSearch:
    """A `BruteForceSearch` that passes a query to `fallback` if the codes do not separate its best items."""

    def __init__(self, table: NDArray[np.int16], fallback: BruteForceSearch) -> None:
        self._table, self._fallback, sample = table, fallback, table[::SAMPLE_STRIDE, :-1]
        # The best uniform step between four levels of a normal distribution is its standard deviation.
        self._steps = sample.std(axis=0, dtype=np.float32).clip(1)
        block_count = -(-len(table) // BLOCK_SIZE)
        self._codes = np.empty((block_count, len(self._steps), BLOCK_WORDS), np.uint16)
        _encode_table(table, sample.mean(axis=0, dtype=np.float32) - 2 * self._steps, 1 / self._steps, self._codes)
        self._estimates = np.empty((block_count, BLOCK_SIZE), np.uint16)
        biases = table[:, -1].astype(np.float32)
        self._bias_step = max(1, float(np.ptp(biases))) / MAX_BIAS_CODE
        bias_codes = np.rint((biases - biases.min()) / self._bias_step).astype(np.uint8)
        self._bias_codes = np.pad(bias_codes, (0, -len(table) % BLOCK_SIZE)).reshape(-1, BLOCK_SIZE)
        self._zero_boosts = np.zeros(len(table), np.float32)
        self._read_count = int(READ_FRACTION * table.shape[1]) // GROUP_SIZE * GROUP_SIZE

    def find_candidates(self, embeddings: Floats, skipped_items: Int32s, eligible: Mask, count: int) -> Int32s:
        candidates, uncertain_rows = np.zeros((len(embeddings), count), np.int32), []
        for row, query in enumerate(embeddings):
            if (best_items := self._find_best_items(query, skipped_items[row], eligible, count)) is None:
                uncertain_rows.append(row)
            else:
                candidates[row] = best_items
        if rows := uncertain_rows:
            fallback_items = self._fallback.find_candidates(embeddings[rows], skipped_items[rows], eligible, count)
            candidates = np.pad(candidates, [(0, 0), (0, max(0, fallback_items.shape[1] - count))])
            candidates[rows, : fallback_items.shape[1]] = fallback_items
        return candidates

    def _find_best_items(self, query: Floats, skipped_items: Int32s, eligible: Mask, count: int) -> Int32s | None:
        """Return the best `count` items for `query`, unordered, or None if they are uncertain."""
        if (estimates := self._estimate_scores(query)) is None:
            return None
        estimates[skipped_items] = 0
        sample = estimates[::SAMPLE_STRIDE][eligible[::SAMPLE_STRIDE]]
        max_candidate_count = MAX_CANDIDATE_FRACTION * len(estimates)
        for factor in CANDIDATE_FACTORS:
            rank = ceil(factor * max(count, MIN_LIST_LENGTH) / SAMPLE_STRIDE)
            if rank > len(sample):
                break
            items = np.flatnonzero(estimates >= max(1, np.partition(sample, -rank)[-rank])).astype(np.int32)
            items = items[eligible[items]]
            if not 2 * count <= len(items) <= max_candidate_count:
                break
            best = self._score_items(query, items).argpartition(-count)[-count:]
            item_estimates, middle = estimates[items], len(items) // 2
            median = np.partition(item_estimates, middle)[middle]
            if np.count_nonzero(item_estimates[best] <= median) <= MAX_LOWER_HALF_FRACTION * count:
                return items[best]
        return None

    def _estimate_scores(self, query: Floats) -> UInt16s | None:
        """Return, by item, a number that rises with its score, or None if `query` is zero or not finite."""
        weights, bias_weight = query[:-1] * self._steps, float(query[-1]) * self._bias_step
        dimensions = (-np.abs(weights)).argsort()[: self._read_count].reshape(-1, GROUP_SIZE)
        weights = weights[dimensions]
        unit = (MAX_CODE * float(np.abs(weights).sum()) + MAX_BIAS_CODE * abs(bias_weight)) / MAX_ESTIMATE
        if not 0 < unit < inf:
            return None
        group_weights = np.rint(np.abs(weights).mean(axis=1) / unit).astype(np.uint16)
        # Complementing a code reverses its order, as a negative weight does.
        masks = np.where(weights < 0, 0xFFFF, 0).astype(np.uint16)
        bias_weight = round(bias_weight / unit)
        _sum_codes(self._codes, dimensions, masks, group_weights, self._bias_codes, bias_weight, self._estimates)
        return self._estimates.ravel()[: len(self._table)]

    def _score_items(self, query: Floats, items: Int32s) -> Floats:
        """Return the exact dot products, without repeat biases and boosts."""
        no_boosts = _NO_ITEMS, _NO_BOOSTS, self._zero_boosts
        return kernels.score_items(self._table, query[None], _NO_ITEMS, *no_boosts, items[None])[0]


@compile_eagerly((readonly_array(int16), float32[::1], float32[::1], uint16[:, :, ::1]))
def _encode_table(table: NDArray[np.int16], minima: Floats, scales: Floats, codes: UInt16s) -> None:
    """Fill `codes` [blocks, dimensions, BLOCK_WORDS] from the first `len(minima)` columns of `table`."""
    for block in range(len(codes)):
        words = np.zeros((BLOCK_WORDS, len(minima)), np.uint16)
        for offset in range(min(BLOCK_SIZE, len(table) - block * BLOCK_SIZE)):
            lane, index = divmod(offset, BLOCK_WORDS)
            values, item_words = table[block * BLOCK_SIZE + offset], words[index]
            for column in range(len(minima)):
                level = np.int32((np.float32(values[column]) - minima[column]) * scales[column])
                item_words[column] |= np.int32(min(max(level, np.int32(0)), np.int32(MAX_CODE))) << 2 * lane
        for column in range(len(minima)):
            for index in range(BLOCK_WORDS):
                codes[block, column, index] = words[index, column]


@compile_eagerly((uint16[:, ::1], int64[::1], uint16[::1], uint16, uint16[::1]))
def _add_group(codes: UInt16s, dimensions: Ints, masks: UInt16s, weight: int, totals: UInt16s) -> None:
    """Add `weight` times the sum of one block's `codes` in five `dimensions` to each item's total."""
    # Only unrolled, with a variable for each dimension, does the loop compile to 16-bit vector instructions.
    a, b, c = codes[dimensions[0]], codes[dimensions[1]], codes[dimensions[2]]
    d, e = codes[dimensions[3]], codes[dimensions[4]]
    mask_a, mask_b, mask_c, mask_d, mask_e = masks[0], masks[1], masks[2], masks[3], masks[4]
    for i in range(BLOCK_WORDS):
        even_lanes = odd_lanes = 0  # four sums of 4 bits each
        for word in a[i] ^ mask_a, b[i] ^ mask_b, c[i] ^ mask_c, d[i] ^ mask_d, e[i] ^ mask_e:
            even_lanes += word & 0x3333
            odd_lanes += word >> 2 & 0x3333
        totals[i] += weight * (even_lanes & 15)
        totals[i + BLOCK_WORDS] += weight * (odd_lanes & 15)
        totals[i + 2 * BLOCK_WORDS] += weight * (even_lanes >> 4 & 15)
        totals[i + 3 * BLOCK_WORDS] += weight * (odd_lanes >> 4 & 15)
        totals[i + 4 * BLOCK_WORDS] += weight * (even_lanes >> 8 & 15)
        totals[i + 5 * BLOCK_WORDS] += weight * (odd_lanes >> 8 & 15)
        totals[i + 6 * BLOCK_WORDS] += weight * (even_lanes >> 12 & 15)
        totals[i + 7 * BLOCK_WORDS] += weight * (odd_lanes >> 12 & 15)


@compile_eagerly((uint16[:, :, ::1], int64[:, ::1], uint16[:, ::1], uint16[::1], uint8[:, ::1], int64, uint16[:, ::1]))
def _sum_codes(
    codes: UInt16s,
    dimensions: Ints,
    masks: UInt16s,
    weights: UInt16s,
    bias_codes: NDArray[np.uint8],
    bias_weight: int,
    estimates: UInt16s,
) -> None:
    """Fill `estimates` [blocks, BLOCK_SIZE]. `dimensions`, `masks` and `weights` have a row for each group."""
    # The sums wrap in 16 bits, so the offset cancels a negative `bias_weight`.
    offset, factor = np.uint16(max(0, -bias_weight * MAX_BIAS_CODE)), np.uint16(bias_weight)
    for block in range(len(codes)):
        totals, biases = estimates[block], bias_codes[block]
        for index in range(BLOCK_SIZE):
            totals[index] = offset + factor * biases[index]
        for group in range(len(weights)):
            _add_group(codes[block], dimensions[group], masks[group], weights[group], totals)

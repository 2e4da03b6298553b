"""The inner loops of retrieval. They check no bounds: every item index must lie within the embedding table.

`eligible` masks the items that may be returned. A kernel clears entries to deduplicate, and restores them on return.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float32, int16, int32, int64
from numba.extending import intrinsic
from numpy.typing import NDArray

from nextpick.serving.retrieval.fixed_point import FIXED_POINT_SCALE, ItemEmbeddings
from nextpick.utils.arrays import CACHE_LINE_BYTES, Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly, readonly_array

# A sort key is a float32 score widened to float64, with the item index in the 29 unused bits of its mantissa.
ITEM_INDEX_MASK = (1 << 29) - 1
FLOAT32_MAX = float(np.finfo(np.float32).max)
PREFETCH_DISTANCE = 16  # items
CACHE_LINE_WORDS = CACHE_LINE_BYTES // 4
_EMBEDDING_TYPES = readonly_array(int16), readonly_array(float32)
_FLOATS, _INDICES = readonly_array(float32), readonly_array(int32)
_BOOSTS = _INDICES, _FLOATS, float32[::1]


@intrinsic
def _prefetch_address(context: Any, address: Any) -> Any:
    """Start loading a cache line. It saves a fifth of the scoring time at 43,000 items, and more on larger tables."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        function_type = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        prefetch = builder.module.declare_intrinsic("llvm.prefetch", [pointer], function_type)
        builder.call(prefetch, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])
        return arguments[0]

    return address(address), emit_code


@compile_eagerly((int64, int64))
def prefetch_bytes(address: int, byte_count: int) -> None:
    for offset in range(0, byte_count, CACHE_LINE_BYTES):
        _prefetch_address(address + offset)


@compile_eagerly(*((t, _FLOATS, int64, int32[::1], float32[::1]) for t in _EMBEDDING_TYPES))
def _compute_products(table: ItemEmbeddings, queries: Floats, row: int, items: Int32s, scores: Floats) -> None:
    """Write the dot products of query `row` with `items` to `scores`."""
    scale, address = FIXED_POINT_SCALE if table.itemsize == 2 else np.float32(1), np.int64(table.ctypes.data)
    for item in items[:PREFETCH_DISTANCE]:
        prefetch_bytes(address + item * table.strides[0], table.strides[0])
    for index in range(len(items)):
        if index + PREFETCH_DISTANCE < len(items):
            prefetch_bytes(address + items[index + PREFETCH_DISTANCE] * table.strides[0], table.strides[0])
        table_row, total = np.uint32(items[index]), np.float32(0)
        for column in range(table.shape[1]):
            total += queries[row, column] * np.float32(table[table_row, column])
        scores[index] = total * scale


@compile_eagerly(*((t, _FLOATS, _INDICES, *_BOOSTS, int64, int32[::1], float32[::1]) for t in _EMBEDDING_TYPES))
def _score_row(
    table: ItemEmbeddings,
    queries: Floats,
    session_items: Int32s,
    boosted_items: Int32s,
    boosts: Floats,
    totals: Floats,
    row: int,
    items: Int32s,
    scores: Floats,
) -> None:
    """Write the scores of `items` for query `row` to `scores`. `totals` [all items] is zero before and after."""
    _compute_products(table, queries, row, items, scores)
    repeat_count = 0
    if queries.shape[1] > table.shape[1]:  # the rest of the query is its repeat biases
        while repeat_count < session_items.shape[1] and session_items[row, repeat_count]:
            column = min(table.shape[1] + repeat_count, queries.shape[1] - 1)
            totals[np.uint32(session_items[row, repeat_count])] += queries[row, column]
            repeat_count += 1
    if not repeat_count and not boosts.shape[1]:
        return
    for slot in range(boosts.shape[1]):
        if boosted_items[row, slot]:
            totals[np.uint32(boosted_items[row, slot])] += boosts[row, slot]
    for index in range(len(items)):
        scores[index] += totals[np.uint32(items[index])]
    for slot in range(boosts.shape[1]):
        totals[np.uint32(boosted_items[row, slot])] = 0
    for recency in range(repeat_count):
        totals[np.uint32(session_items[row, recency])] = 0


@compile_eagerly(*((t, _FLOATS, _INDICES, *_BOOSTS, int32[:, ::1]) for t in _EMBEDDING_TYPES))
def score_items(
    table: ItemEmbeddings,
    queries: Floats,
    session_items: Int32s,
    boosted_items: Int32s,
    boosts: Floats,
    boost_totals: Floats,
    items: Int32s,
) -> Floats:
    scores = np.empty(items.shape, np.float32)
    for row in range(len(items)):
        _score_row(table, queries, session_items, boosted_items, boosts, boost_totals, row, items[row], scores[row])
    return scores


@compile_eagerly((_INDICES, int64, boolean[::1], int32[::1], int64))
def append_eligible_items(candidates: Int32s, row: int, eligible: Mask, items: Int32s, count: int) -> int:
    """Append the eligible `candidates[row]` to `items[:count]`, clear them in `eligible`, and return the new count."""
    for column in range(candidates.shape[1]):
        item = np.uint32(candidates[row, column])
        if item:
            items[np.uint64(count)] = item
            count += eligible[item]
            eligible[item] = False
    return count


@compile_eagerly(*((t, _FLOATS, _INDICES, *_BOOSTS, _INDICES, _INDICES, boolean[::1], int64) for t in _EMBEDDING_TYPES))
def compute_sort_keys(
    table: ItemEmbeddings,
    queries: Floats,
    session_items: Int32s,
    boosted_items: Int32s,
    boosts: Floats,
    boost_totals: Floats,
    excluded_items: Int32s,
    candidates: Int32s,
    eligible: Mask,
    min_width: int,
) -> NDArray[np.float64]:
    """Return [batch, at least `min_width`] keys: one for each distinct candidate, session item and boosted item."""
    capacity = max(min_width, session_items.shape[1] + boosted_items.shape[1] + candidates.shape[1])
    keys, width = np.full((len(queries), capacity), -np.inf), min_width
    key_bits = keys.view(np.int64)
    items = np.empty(excluded_items.shape[1] + capacity, np.int32)
    scores = np.empty(len(items), np.float32)
    for row in range(len(queries)):
        start = append_eligible_items(excluded_items, row, eligible, items, 0)
        stop = append_eligible_items(session_items, row, eligible, items, start)
        stop = append_eligible_items(boosted_items, row, eligible, items, stop)
        stop = append_eligible_items(candidates, row, eligible, items, stop)
        row_items, row_scores = items[start:stop], scores[start:stop]
        _score_row(table, queries, session_items, boosted_items, boosts, boost_totals, row, row_items, row_scores)
        for index in range(len(row_items)):
            score = row_scores[index]
            keys[row, index] = min(score, FLOAT32_MAX) if score > -FLOAT32_MAX else -FLOAT32_MAX
        for index in range(len(row_items)):
            key_bits[row, index] |= row_items[index]
        for index in range(stop):
            eligible[np.uint32(items[index])] = True
        width = max(width, stop - start)
    return keys[:, :width]


@compile_eagerly((int64[:, :], int64[:, ::1], float32[:, ::1]))
def decode_top_keys(keys: Ints, items: Ints, scores: Floats) -> None:
    """Fill `items` and `scores` from the ends of the ascending rows of `keys`."""
    for row in range(len(keys)):
        for rank in range(items.shape[1]):
            key = keys[row, keys.shape[1] - 1 - rank]
            items[row, rank] = key & ITEM_INDEX_MASK
            scores[row, rank] = np.int64(key & ~ITEM_INDEX_MASK).view(np.float64)


@compile_eagerly((_INDICES, _INDICES, readonly_array(int64, 1), boolean[::1]))
def gather_neighbours(neighbours: Int32s, sources: Int32s, counts: Ints, eligible: Mask) -> tuple[Int32s, Floats]:
    """Return the `counts[i]` nearest eligible neighbours of `sources[:, i]`, and each row's eligible fraction."""
    candidates = np.zeros((len(sources), counts.sum()), np.int32)
    eligible_fractions = np.ones(len(sources), np.float32)
    for row in range(len(sources)):
        for index in range(min(2, sources.shape[1]) if row + 2 < len(sources) else 0):
            offset = sources[row + 2, index] * neighbours.strides[0]
            prefetch_bytes(np.int64(neighbours.ctypes.data) + offset, neighbours.itemsize * counts[0])
        count = visited_count = 0
        for index in range(min(len(counts), sources.shape[1])):
            source = np.uint32(sources[row, index])
            if source == 0:
                break
            stop = count + counts[index]
            for column in range(neighbours.shape[1]):
                item = np.uint32(neighbours[source, column])
                candidates[row, np.uint64(count)] = item
                count += eligible[item]
                visited_count += 1 if item else 0
                if count == stop:
                    break
        if visited_count:
            eligible_fractions[row] = count / visited_count
    return candidates, eligible_fractions

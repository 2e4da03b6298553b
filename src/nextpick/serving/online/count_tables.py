"""The arrays of the online counts, and the loops that update them. Each item has a slot, and slot 0 means none."""

from typing import NamedTuple

import numpy as np
from numba import boolean, float32, int32, typeof, uint16
from numpy.typing import NDArray

from nextpick.utils.arrays import Floats, Int32s, Mask
from nextpick.utils.jit import compile_eagerly

# The decay rates. RECENT is measured in observations, so it follows a shift at any level of traffic.
RECENT, SHORT, MEDIUM, LONG = DECAY_RATES = range(4)
FIRST, LATER = range(2)  # whether an event opened its session
# The counts for a pair of items. A co-visit is at any distance up to CONTEXT_LENGTH.
TRANSITIONS, RECENT_TRANSITIONS, COVISITS = PAIR_COUNTS = range(3)
PAIR_DECAY_RATES = LONG, RECENT, LONG
MAX_SUCCESSORS, PREDECESSOR_COUNT = 64, 3
VISITOR_TAG_COUNT = 16  # a visitor counts for an item again only after this many others


class CountTables(NamedTuple):
    """Every table is indexed by slot. Decayed counts are stored multiplied by their rate's current scale."""

    popularity: Floats  # [slots, FIRST or LATER, DECAY_RATES]
    visitor_tags: NDArray[np.uint16]  # [slots, VISITOR_TAG_COUNT], newest first
    # [slots, MAX_SUCCESSORS]. A successor is negated until a second visitor confirms it, and 0 ends a row.
    successors: Int32s
    pair_counts: Floats  # [slots, PAIR_COUNTS, MAX_SUCCESSORS]
    predecessors: Int32s  # [slots, PREDECESSOR_COUNT]: the sources of the latest transitions to the slot


def allocate_tables(slot_count: int) -> CountTables:
    """The operating system commits the memory of a slot only when it is first written."""
    return CountTables(
        np.zeros((slot_count, 2, len(DECAY_RATES)), np.float32),
        np.zeros((slot_count, VISITOR_TAG_COUNT), np.uint16),
        np.zeros((slot_count, MAX_SUCCESSORS), np.int32),
        np.zeros((slot_count, len(PAIR_COUNTS), MAX_SUCCESSORS), np.float32),
        np.zeros((slot_count, PREDECESSOR_COUNT), np.int32),
    )


TABLES_TYPE = typeof(allocate_tables(1))


@compile_eagerly((int32[::1], float32[:, ::1], int32))
def _claim_column(successors: Int32s, counts: Floats, slot: int) -> int:
    """Return the column of `slot` in one item's row. A new successor replaces the one with the fewest co-visits."""
    weakest = 0
    for column in range(MAX_SUCCESSORS):
        if abs(successors[column]) == slot:
            successors[column] = slot
            return column
        if successors[column] == 0:
            weakest = column
            break
        if counts[COVISITS, column] < counts[COVISITS, weakest]:
            weakest = column
    successors[weakest] = -slot
    for kind in range(len(counts)):
        counts[kind, weakest] = 0
    return weakest


@compile_eagerly((TABLES_TYPE, int32[:, ::1], uint16[::1], float32[:, ::1]))
def count_paths(tables: CountTables, paths: Int32s, tags: NDArray[np.uint16], weights: Floats) -> Mask:
    """Count each of `paths`, a slot and then the slots before it, with its `weights` [paths, DECAY_RATES].

    Return a mask of the paths that counted, which excludes a visitor's repeats.
    """
    is_counted = np.zeros(len(paths), np.bool_)
    for row in range(len(paths)):
        path = paths[row]
        slot, recent_tags, is_repeat = path[0], tables.visitor_tags[path[0]], False
        for index in range(VISITOR_TAG_COUNT):
            is_repeat |= recent_tags[index] == tags[row]
        if is_repeat:
            continue
        for index in range(VISITOR_TAG_COUNT - 1, 0, -1):
            recent_tags[index] = recent_tags[index - 1]
        recent_tags[0], is_counted[row] = tags[row], True
        for rate in range(weights.shape[1]):
            tables.popularity[slot, LATER if path[1] else FIRST, rate] += weights[row, rate]
        for distance in range(1, len(path)):
            source, is_duplicate = path[distance], False
            for nearer in range(distance):
                is_duplicate |= path[nearer] == source
            if source == 0 or is_duplicate:
                continue
            counts = tables.pair_counts[source]
            column = _claim_column(tables.successors[source], counts, slot)
            counts[COVISITS, column] += weights[row, LONG]
            if distance == 1:
                for index in range(PREDECESSOR_COUNT - 1, 0, -1):
                    tables.predecessors[slot, index] = tables.predecessors[slot, index - 1]
                tables.predecessors[slot, 0] = source
                counts[RECENT_TRANSITIONS, column] += weights[row, RECENT]
                counts[TRANSITIONS, column] += weights[row, LONG]
    return is_counted


@compile_eagerly((TABLES_TYPE, boolean[::1]))
def clear_slots(tables: CountTables, is_freed: Mask) -> None:
    """Remove every count of the slots in `is_freed`, also from the rows of other slots."""
    for slot in range(len(is_freed)):
        successors, counts, length = tables.successors[slot], tables.pair_counts[slot], 0
        if is_freed[slot]:
            tables.popularity[slot].fill(0)
            tables.visitor_tags[slot].fill(0)
        for index in range(PREDECESSOR_COUNT):
            if is_freed[slot] or is_freed[tables.predecessors[slot, index]]:
                tables.predecessors[slot, index] = 0
        for column in range(MAX_SUCCESSORS):
            successor = successors[column]
            if successor == 0:
                break
            successors[column] = 0
            if not is_freed[slot] and not is_freed[abs(successor)]:
                successors[length] = successor
                for kind in range(len(counts)):
                    counts[kind, length] = counts[kind, column]
                length += 1

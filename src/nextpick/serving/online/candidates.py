"""The online ranker's candidates: a release's best items, joined with the best by live counts."""

from typing import NamedTuple

import numpy as np
from numba import boolean, float32, int32, int64, typeof

from nextpick.serving.online.count_tables import (
    MAX_SUCCESSORS,
    PREDECESSOR_COUNT,
    RECENT_TRANSITIONS,
    TABLES_TYPE,
    CountTables,
)
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly

CANDIDATE_COUNT = 96
RELEASE_CANDIDATE_COUNT = 20  # they take the first columns, in the release's order
POPULAR_CANDIDATE_COUNT = 32  # more are added if the successors leave room
RELATED_SLOT_COUNT = 3 + 3 * PREDECESSOR_COUNT
MIN_VISITOR_COUNT = 3  # for an item that the release lacks, so that one visitor cannot invent one for the others


class SlotMaps(NamedTuple):
    """Joins the slots of the counts to one release and one set of rules."""

    item_indices: Int32s  # by slot; 0 for an item that the release does not know
    slots: Int32s  # by item index
    catalogue_rows: Int32s  # by slot
    known_item_mask: Mask  # by item index; empty if every known item is eligible
    new_item_mask: Mask  # by catalogue row: whether an item that the release does not know is eligible
    columns: Int32s  # by slot; scratch space for one query, which is all 0 between queries


class RankerQueries(NamedTuple):
    recent_slots: Int32s  # [batch, at least 2]: the session's last items, newest first
    excluded_slots: Int32s  # [batch, any]
    # Where the visitor has rejected items. Only the release knows what is like them, so it picks the known items.
    has_negative_items: Mask
    release_items: Ints  # [batch, RELEASE_CANDIDATE_COUNT]
    release_scores: Floats


_INDICES, _MASK, _INDEX_ROWS = np.zeros(1, np.int32), np.zeros(1, np.bool_), np.zeros((2, 2), np.int32)
MAPS_TYPE = typeof(SlotMaps(_INDICES, _INDICES, _INDICES, _MASK, _MASK, _INDICES))
QUERIES_TYPE = typeof(
    RankerQueries(_INDEX_ROWS, _INDEX_ROWS, _MASK, _INDEX_ROWS.astype(np.int64), _INDEX_ROWS.astype(np.float32))
)


@compile_eagerly((TABLES_TYPE, int32, int32))
def find_top_successor(tables: CountTables, slot: int | np.int32, excluded_slot: int) -> np.int32:
    """Return the confirmed successor of `slot` with the most recent transitions, other than `excluded_slot`, or 0."""
    top_successor, max_count = np.int32(0), np.float32(0)
    for index in range(MAX_SUCCESSORS):
        successor, count = tables.successors[slot, index], tables.pair_counts[slot, RECENT_TRANSITIONS, index]
        if successor == 0:
            break
        if count > max_count and successor > 0 and successor != excluded_slot:
            top_successor, max_count = successor, count
    return top_successor


@compile_eagerly((TABLES_TYPE, MAPS_TYPE, int32[::1]))
def find_new_item_rows(tables: CountTables, maps: SlotMaps, current_slots: Int32s) -> Ints:
    """Return the rows whose current item has a confirmed successor where the release lacks one of the two."""
    has_new_item = np.zeros(len(current_slots), np.bool_)
    for row, slot in enumerate(current_slots):
        for index in range(MAX_SUCCESSORS):
            successor = tables.successors[slot, index]
            if successor == 0:
                break
            if successor > 0 and maps.item_indices[successor]:
                has_new_item[row] |= maps.item_indices[slot] == 0
            elif successor > 0 and tables.visitor_tags[successor, MIN_VISITOR_COUNT - 1]:
                has_new_item[row] |= maps.new_item_mask[maps.catalogue_rows[successor]]
    return np.flatnonzero(has_new_item)


@compile_eagerly((TABLES_TYPE, MAPS_TYPE, boolean, int32[::1], int32[::1], int64, int64))
def _append_slots(
    tables: CountTables,
    maps: SlotMaps,
    allows_known_items: bool,
    new_slots: Int32s,
    slots: Int32s,
    count: int,
    max_count: int,
) -> int:
    """Append the eligible `new_slots` to `slots[:count]`, and return the new count."""
    for slot in new_slots:
        if slot == 0 or count >= max_count:
            break
        if slot < 0 or maps.columns[slot]:
            continue
        item = maps.item_indices[slot]
        if item:
            is_eligible = allows_known_items and (len(maps.known_item_mask) == 0 or maps.known_item_mask[item])
        else:
            is_confirmed = tables.visitor_tags[slot, MIN_VISITOR_COUNT - 1] > 0
            is_eligible = is_confirmed and maps.new_item_mask[maps.catalogue_rows[slot]]
        if is_eligible:
            slots[count] = slot
            count += 1
            maps.columns[slot] = 1
    return count


@compile_eagerly((TABLES_TYPE, int32, int32, int32[::1]))
def _fill_related_slots(tables: CountTables, current: int, previous: int, output: Int32s) -> None:
    """Write `current`, and the slots whose successors stand in for its own, to `output` [RELATED_SLOT_COUNT]."""
    successor = find_top_successor(tables, current, current)
    output[0], output[1], output[2] = current, find_top_successor(tables, previous, current), successor
    for index in range(PREDECESSOR_COUNT):
        predecessor = tables.predecessors[current, index]
        output[3 + index] = find_top_successor(tables, predecessor, current)
        output[3 + PREDECESSOR_COUNT + index] = predecessor
        output[3 + 2 * PREDECESSOR_COUNT + index] = tables.predecessors[successor, index]


@compile_eagerly((TABLES_TYPE, int32, float32, int32[::1]))
def _select_recent_successors(tables: CountTables, slot: np.int32, min_count: np.float32, output: Int32s) -> Int32s:
    """Return the part of `output` with the successors of `slot` whose stored recent transitions exceed `min_count`."""
    length = 0
    for index in range(MAX_SUCCESSORS):
        if tables.successors[slot, index] == 0:
            break
        output[length] = tables.successors[slot, index]
        length += tables.pair_counts[slot, RECENT_TRANSITIONS, index] > min_count
    return output[:length]


@compile_eagerly((TABLES_TYPE, MAPS_TYPE, QUERIES_TYPE, int32[::1], float32))
def select_candidates(
    tables: CountTables, maps: SlotMaps, queries: RankerQueries, popular_slots: Int32s, min_recent_count: np.float32
) -> tuple[Int32s, Int32s]:
    """Return the keys and the slots of each query's candidates, both [batch, CANDIDATE_COUNT] and padded with 0.

    A key is an item index or, for an item that the release lacks, its negated slot.
    """
    all_keys = np.zeros((len(queries.recent_slots), CANDIDATE_COUNT), np.int32)
    all_slots = np.zeros_like(all_keys)
    related_slots, buffer = np.zeros(RELATED_SLOT_COUNT, np.int32), np.zeros(MAX_SUCCESSORS, np.int32)
    for row in range(len(all_keys)):
        keys, slots, release_count = all_keys[row], all_slots[row], 0
        for slot in queries.excluded_slots[row]:
            maps.columns[slot] = 1
        while release_count < RELEASE_CANDIDATE_COUNT and queries.release_items[row, release_count]:
            item = queries.release_items[row, release_count]
            keys[release_count], slots[release_count] = item, maps.slots[item]
            maps.columns[maps.slots[item]] = 1
            release_count += 1

        current, previous = queries.recent_slots[row, 0], queries.recent_slots[row, 1]
        allows_known_items, max_count = not queries.has_negative_items[row], release_count + POPULAR_CANDIDATE_COUNT
        count = _append_slots(tables, maps, allows_known_items, popular_slots, slots, release_count, max_count)
        # Recent successors come first, because after a shift the stale ones would fill every column.
        _fill_related_slots(tables, current, previous, related_slots)
        for source in related_slots:
            successors = _select_recent_successors(tables, source, min_recent_count, buffer)
            count = _append_slots(tables, maps, allows_known_items, successors, slots, count, CANDIDATE_COUNT)
        for source in current, find_top_successor(tables, previous, current), previous:
            successors = tables.successors[source]
            count = _append_slots(tables, maps, allows_known_items, successors, slots, count, CANDIDATE_COUNT)
        count = _append_slots(tables, maps, allows_known_items, popular_slots, slots, count, CANDIDATE_COUNT)

        for column in range(release_count, count):
            keys[column] = maps.item_indices[slots[column]] or -slots[column]
        for slot in slots:
            maps.columns[slot] = 0
        for slot in queries.excluded_slots[row]:
            maps.columns[slot] = 0
    return all_keys, all_slots

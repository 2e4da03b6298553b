"""The inner loops that turn event records into user histories, by the same rule as training."""

import numpy as np
from numba import boolean, float32, from_dtype, int32, int64

from nextpick.config.event_types import NEGATIVE_EVENT_VALUE
from nextpick.features.user_history import MAX_HISTORY_LENGTH
from nextpick.serving.encoders.history_events import EVENT_RECORD, OVERRIDE_LEVEL, PASSIVE_LEVEL
from nextpick.utils.arrays import Floats, Int32s, Ints, Mask
from nextpick.utils.jit import compile_eagerly, readonly_array

_OFFSETS = readonly_array(int64, 1)
_STORED_HISTORIES = _OFFSETS, readonly_array(int32, 1), readonly_array(float32, 1)
_KEY, _COLUMN = range(2)


@compile_eagerly((int64,))
def _create_column_table(key_count: int) -> Int32s:
    """Return an empty hash table for `_assign_column`. Its last row holds its number of keys."""
    size = 4
    while size < 2 * key_count:
        size *= 2
    return np.zeros((size + 1, 2), np.int32)


@compile_eagerly((int32[:, ::1], int32))
def _assign_column(table: Int32s, key: int) -> int:
    """Return the column of the nonzero `key`. Columns are numbered in the order of their keys' first use."""
    size = len(table) - 1
    slot = (key * 0x9E3779B1 >> 15) & (size - 1)
    while table[slot, _KEY] != key:
        if table[slot, _KEY]:
            slot = (slot + 1) & (size - 1)
        else:
            table[slot, _KEY], table[slot, _COLUMN] = key, table[size, _COLUMN]
            table[size, _COLUMN] += 1
    return table[slot, _COLUMN]


@compile_eagerly(
    (readonly_array(from_dtype(EVENT_RECORD), 1), _OFFSETS, _OFFSETS, *_STORED_HISTORIES, boolean, float32)
)
def merge_events(
    events: np.ndarray,
    event_counts: Ints,
    user_indices: Ints,
    stored_starts: Ints,
    stored_items: Int32s,
    stored_values: Floats,
    has_ratings: bool,
    default_rating: float,
) -> tuple[Int32s, Floats, Mask]:
    """Merge each row's `events`, oldest first, with its user's stored history. Return the fields of `UserHistories`.

    An item's value is its latest rating if `has_ratings`, and else its highest event level.
    """
    width = 1
    for row, user in enumerate(user_indices):
        width = max(width, event_counts[row] + (stored_starts[user + 1] - stored_starts[user] if user else 0))
    shape, table = (len(user_indices), width), _create_column_table(width)
    codes, is_negative = np.zeros(shape, np.int32), np.zeros(shape, np.bool_)
    values, stop, width = np.full(shape, NEGATIVE_EVENT_VALUE, np.float32), 0, 1
    for row, user in enumerate(user_indices):
        table.fill(0)
        start, stop = stop, stop + event_counts[row]
        for index in range(stop - 1, start - 1, -1):  # so that the newest item gets the first column
            if events[index].level >= 0:
                _assign_column(table, events[index].code)
        for index in range(stored_starts[user], stored_starts[user + 1] if user else 0):
            column = _assign_column(table, stored_items[index])
            codes[row, column], values[row, column] = stored_items[index], stored_values[index]
        for index in range(start, stop):
            code, level, rating = events[index].code, events[index].level, events[index].rating
            if level == PASSIVE_LEVEL:
                continue
            column = _assign_column(table, code)
            codes[row, column] = code
            if level == OVERRIDE_LEVEL:
                values[row, column], is_negative[row, column] = rating, True
            elif level <= 0:
                continue
            elif not has_ratings:
                values[row, column] = max(values[row, column], level)
            elif not np.isnan(rating):
                values[row, column] = rating
            elif values[row, column] == NEGATIVE_EVENT_VALUE:
                values[row, column] = default_rating
        width = max(width, table[-1, _COLUMN])
    return codes[:, :width].copy(), values[:, :width].copy(), is_negative[:, :width].copy()


@compile_eagerly((int32[:, ::1], int32[:, ::1], float32[:, ::1], boolean[:, ::1], boolean))
def select_inputs(
    keys: Int32s, item_indices: Int32s, values: Floats, mask: Mask, has_ratings: bool
) -> tuple[Ints, Floats]:
    """Return the `item_indices` and `values` that `mask` selects, as those of a `UserHistoryBatch`.

    Entries with equal `keys`, the variants of a group, become one: the newest rating, or else the highest level.
    """
    shape, table = (len(keys), min(keys.shape[1], MAX_HISTORY_LENGTH)), _create_column_table(keys.shape[1])
    input_items, input_values = np.zeros(shape, np.int64), np.zeros(shape, np.float32)
    input_columns, width = np.empty(shape[1], np.int64), 1  # by column of `table`; -1 for an unknown item
    for row in range(len(keys)):
        table.fill(0)
        length = 0
        for index in range(keys.shape[1]):
            if not mask[row, index]:
                continue
            key_count = table[-1, _COLUMN]
            column = _assign_column(table, keys[row, index])
            if column >= MAX_HISTORY_LENGTH:
                continue
            if column == key_count:
                input_columns[column] = length if item_indices[row, index] else -1
                if item_indices[row, index]:
                    input_items[row, length], input_values[row, length] = item_indices[row, index], values[row, index]
                    length += 1
            elif not has_ratings and input_columns[column] >= 0:
                input_column = input_columns[column]
                input_values[row, input_column] = max(input_values[row, input_column], values[row, index])
        width = max(width, length)
    return input_items[:, :width].copy(), input_values[:, :width].copy()

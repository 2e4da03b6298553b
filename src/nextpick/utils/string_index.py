"""Looks up a batch of strings in one compact table, where a dict would miss the CPU cache several times for each."""

from collections.abc import Collection

import numpy as np
from numba import int64

from nextpick.utils.arrays import Ints
from nextpick.utils.jit import compile_eagerly

MAX_LOAD_FACTOR = 0.7
_HASH, _INDEX = range(2)


class StringIndex:
    """Numbers `strings` from 1. It compares only their 64-bit hashes, so it is valid only in this process.

    Among a million strings, another string is mistaken for one of them once in 10^13 lookups.
    """

    def __init__(self, strings: Collection[str]) -> None:
        self._table = np.zeros((1 << int(len(strings) / MAX_LOAD_FACTOR).bit_length(), 2), np.int64)
        _insert_hashes(self._table, _hash_strings(strings))

    def get_indices(self, strings: Collection[str]) -> Ints:
        """Return the index of each of `strings`, or 0 for one that is not in the table."""
        return _find_indices(self._table, _hash_strings(strings))


def _hash_strings(strings: Collection[str]) -> Ints:
    return np.fromiter(map(hash, strings), np.int64, len(strings))


@compile_eagerly((int64[:, ::1], int64))
def _find_row(table: Ints, string_hash: int) -> int:
    """Return the row that has `string_hash`, or else the empty row at which linear probing ends."""
    row = string_hash & (len(table) - 1)
    while table[row, _HASH] != string_hash and table[row, _INDEX]:
        row = (row + 1) & (len(table) - 1)
    return row


@compile_eagerly((int64[:, ::1], int64[::1]))
def _insert_hashes(table: Ints, hashes: Ints) -> None:
    for index in range(len(hashes)):
        row = _find_row(table, hashes[index])
        table[row, _HASH], table[row, _INDEX] = hashes[index], index + 1


@compile_eagerly((int64[:, ::1], int64[::1]))
def _find_indices(table: Ints, hashes: Ints) -> Ints:
    """Replace `hashes` with their indices, and return them."""
    for index in range(len(hashes)):
        hashes[index] = table[_find_row(table, hashes[index]), _INDEX]
    return hashes

"""The lists that each session was last given, against which its next interaction is scored."""

from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np
from numba import int32, int64

from nextpick.serving.batches import RankedBatch
from nextpick.utils.arrays import Int32s, Ints, ensure_capacity
from nextpick.utils.jit import compile_eagerly, readonly_array


class TargetRanks(NamedTuple):
    """The rank of each event's item in its session's previous lists, or 0 for a miss."""

    release: list[int]  # in the list of the release alone
    published: list[int]


class ImpressionCache:
    """Lists by the session's cache row. An entry is an item index, or a hash for an item that the release lacks."""

    def __init__(self) -> None:
        self._release_lists, self._published_lists = np.zeros((0, 0), np.int32), np.zeros((0, 0), np.int32)

    def replace_lists(
        self, rows: list[int], item_ids: Sequence[str], item_indices: Ints, ranked: RankedBatch
    ) -> TargetRanks:
        """Store the lists of `ranked`, and rank each of `item_ids`, which have `item_indices`, in the lists before."""
        row_array, targets, published = np.array(rows), item_indices.copy(), ranked.item_indices
        for table in self._release_lists, self._published_lists:
            ensure_capacity(table, max(rows) + 1, published.shape[1])
        if unknown := np.flatnonzero(item_indices == 0).tolist():
            targets[unknown] = _hash_item_ids([item_ids[index] for index in unknown])
        if ranked.extra_item_ids:
            published, is_extra = published.copy(), published < 0
            published[is_extra] = _hash_item_ids(ranked.extra_item_ids)[~published[is_extra]]
        return TargetRanks(
            _replace_lists(self._release_lists, row_array, targets, ranked.model_item_indices).tolist(),
            _replace_lists(self._published_lists, row_array, targets, published).tolist(),
        )


def _hash_item_ids(item_ids: Sequence[str]) -> Ints:
    """Return negative 32-bit hashes, which equal no item index."""
    return ~(np.fromiter(map(crc32, map(str.encode, item_ids)), np.int64, len(item_ids)) >> 1)


@compile_eagerly((int32[:, ::1], readonly_array(int64, 1), readonly_array(int64, 1), readonly_array(int64)))
def _replace_lists(lists: Int32s, rows: Ints, targets: Ints, new_lists: Ints) -> Ints:
    ranks = np.zeros(len(rows), np.int64)
    for event in range(len(rows)):
        stored, target, rank = lists[rows[event]], targets[event], 0
        for index in range(len(stored)):
            rank = max(rank, index + 1 if stored[index] == target else 0)
            stored[index] = new_lists[event, index]
        ranks[event] = rank
    return ranks

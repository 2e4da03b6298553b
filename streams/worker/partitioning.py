"""`compute_partition` for a batch of keys, in one compiled loop."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
from aiokafka.partitioner import murmur2
from numba import int64, uint8
from numpy.typing import NDArray

from nextpick.streams.kafka.topics import HASH_MASK
from nextpick.utils.arrays import Ints
from nextpick.utils.jit import compile_eagerly, readonly_array

_TEXT = readonly_array(uint8, 1)
_compiled_murmur2 = compile_eagerly((_TEXT,))(murmur2)


def compute_partitions(keys: Sequence[bytes], partition_count: int) -> list[int]:
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    return _hash_keys(np.frombuffer(b"".join(keys), np.uint8), lengths, partition_count).tolist()


def group_by_partition[Value](partitions: list[int], values: Iterable[Value]) -> dict[int, list[Value]]:
    """Return `values`, in order, by their entries in `partitions`."""
    if len(set(partitions)) == 1:
        return {partitions[0]: list(values)}
    groups = defaultdict(list)
    for partition, value in zip(partitions, values, strict=True):
        groups[partition].append(value)
    return groups


@compile_eagerly((_TEXT, int64[::1], int64))
def _hash_keys(text: NDArray[np.uint8], lengths: Ints, partition_count: int) -> Ints:
    partitions, start = np.empty(len(lengths), np.int64), 0
    for index in range(len(lengths)):
        partitions[index] = (_compiled_murmur2(text[start : start + lengths[index]]) & HASH_MASK) % partition_count
        start += lengths[index]
    return partitions

"""The inputs of history models: the items that a user has interacted with, their attributes, and their friends."""

from collections.abc import Iterator
from math import log2
from typing import NamedTuple

import numpy as np

from nextpick.records.metadata import Metadata, parse_number
from nextpick.utils.arrays import Mask

MAX_HISTORY_LENGTH = 1000  # distinct items, the newest
RECENT_ITEM_COUNT = 10  # that a feed based on sessions reads of a user whose session is empty
MAX_FRIENDS = 200
MAX_ATTRIBUTES = 32
BINS_PER_DOUBLING = 3

# Each item id with its rating or event weight, newest first.
UserHistory = dict[str, float]


class UserHistoryBatch[Array](NamedTuple):
    """Each array is [batch, at least 1], padded at the end with 0. Stored ONNX graphs use these field names."""

    items: Array  # int64; distinct item indices, newest first
    values: Array  # float32; each item's rating, or else its event weight, from 1
    attributes: Array  # int64; indices into Vocabulary.attributes
    friends: Array  # int64; indices into Vocabulary.users


def filter_histories(batch: UserHistoryBatch[np.ndarray], mask: Mask) -> UserHistoryBatch[np.ndarray]:
    """Keep the history entries that `mask` selects, moved to the start of each row."""
    items, values = batch.items * mask, batch.values * mask
    if not np.array_equal(mask, np.arange(mask.shape[1]) < mask.sum(axis=1)[:, None]):
        order = (~mask).argsort(axis=1, kind="stable")
        items, values = np.take_along_axis(items, order, 1), np.take_along_axis(values, order, 1)
    return batch._replace(items=items, values=values)


def iter_attribute_pairs(user: Metadata) -> Iterator[tuple[str, str]]:
    """Yield a user's attributes as categories. A number, such as an age, falls into a bin about 25% wide."""
    for name, values in user.items():
        if name not in ("user_id", "friends"):
            for value in values if isinstance(values, list) else [values]:
                if (number := parse_number(value)) is not None and number > 0:
                    yield name, f"bin {round(BINS_PER_DOUBLING * log2(number))}"
                elif isinstance(value, str | int | float):
                    yield name, str(value)

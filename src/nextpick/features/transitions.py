"""Transition boosts: what a session's recent items add to the scores of the items that followed them in training."""

from typing import NamedTuple

import numpy as np

from nextpick.utils.arrays import Floats, Int32s, Ints

# These are part of the stored format, because each release has fitted its boosts to them. Both are by recency.
SUCCESSOR_COUNTS = np.array([32, 16, 8, 8, 4, 4])
RECENCY_WEIGHTS = np.array([1, 1, 1 / 2, 1 / 3, 1 / 4, 1 / 5], np.float32)
MAX_SUCCESSOR_COUNT = int(SUCCESSOR_COUNTS.max())
BOOST_COLUMN_COUNT = 2  # for a session's last item, and for any earlier one

# A slot is one successor of one of the session's items.
SLOT_RECENCIES = np.repeat(np.arange(len(SUCCESSOR_COUNTS)), SUCCESSOR_COUNTS)
SLOT_RANKS = np.concatenate(list(map(np.arange, SUCCESSOR_COUNTS)))
SLOT_COLUMNS = np.minimum(SLOT_RECENCIES, BOOST_COLUMN_COUNT - 1)
SLOT_WEIGHTS = RECENCY_WEIGHTS[SLOT_RECENCIES]


class TransitionTable(NamedTuple):
    """No boost is negative, so a search that adds every boosted item to its candidates misses nothing through them."""

    successors: Int32s  # [items, MAX_SUCCESSOR_COUNT], most frequent first, padded with 0
    boosts: Floats  # [items, MAX_SUCCESSOR_COUNT, BOOST_COLUMN_COUNT]

    def add_boosts(self, scores: Floats, recent_items: Ints) -> None:
        """Add the boosts of `recent_items` [cases, any], newest first, to `scores` [cases, items] in place."""
        sources = get_slot_sources(recent_items)
        boosts = self.boosts[sources, SLOT_RANKS, SLOT_COLUMNS] * SLOT_WEIGHTS
        np.add.at(scores, (np.arange(len(scores))[:, None], self.successors[sources, SLOT_RANKS]), boosts)


def get_slot_sources(recent_items: Ints) -> Ints:
    """Return [cases, slots]: the item of `recent_items` [cases, any] that each slot belongs to, or 0."""
    return np.pad(recent_items, [(0, 0), (0, len(SUCCESSOR_COUNTS))])[:, SLOT_RECENCIES]

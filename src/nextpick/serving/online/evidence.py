"""Which of a session's items lead to an item in the online counts."""

from collections.abc import Sequence

import numpy as np

from nextpick.serving.online.count_tables import COVISITS, LONG
from nextpick.serving.online.counts import OnlineCounts

PRIOR_COVISIT_COUNT = 1  # it counts as one more cause, so that few co-visits never get a large weight


def weigh_predecessors(counts: OnlineCounts, predecessor_ids: Sequence[str], item_id: str) -> dict[str, float]:
    """Return those `predecessor_ids` that `item_id` has followed, with their fractions of co-visits, largest first."""
    if not (item_slot := counts.slots.get(item_id)):
        return {}
    slots = counts.get_slots([predecessor_ids])[0]
    is_item = counts.tables.successors[slots] == item_slot
    covisits = (counts.tables.pair_counts[slots, COVISITS] * is_item).sum(axis=1) / counts.scales[LONG]
    weights = (covisits / (covisits.sum() + PRIOR_COVISIT_COUNT)).astype(np.float64).round(3)
    return {predecessor_ids[index]: float(weights[index]) for index in (-weights).argsort() if weights[index]}

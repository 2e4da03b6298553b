"""The page views of the demo's shop around a shift of preferences, and hit rates over windows of them."""

import time
from collections import Counter
from itertools import islice
from typing import NamedTuple

import numpy as np
import polars as pl

from nextpick.demo.simulator import ShopSimulator
from nextpick.demo.traffic import SIMULATED_RATE, SIMULATED_TRAINING_EVENTS
from nextpick.evaluation.cases import MISS_RANK, NextItemCases
from nextpick.evaluation.predictions import find_target_ranks
from nextpick.utils.arrays import Ints

EVENTS_BEFORE_SHIFT = 7000  # about as many as in a demo of the default duration
EVENTS_AFTER_SHIFT, WINDOW_SIZE = 10_000, 500
POPULARITY_WINDOW_SIZE = 2000  # events; it is short, so that the baseline follows the shift too


class HitRates(NamedTuple):
    before_shift: float
    after_shift: list[float]  # in consecutive windows of WINDOW_SIZE events


def generate_shift_logs(seed: int, events_after_shift: int = EVENTS_AFTER_SHIFT) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return a training log, and a test log whose preferences shift after EVENTS_BEFORE_SHIFT events."""
    simulator = ShopSimulator(seed)
    events = list(islice(simulator.generate_events(), SIMULATED_TRAINING_EVENTS))
    events += islice(test_events := simulator.generate_events(), EVENTS_BEFORE_SHIFT)
    simulator.shift_preferences()
    events += islice(test_events, events_after_shift)
    log = pl.DataFrame(events).with_columns(
        timestamp=time.time() - (pl.len() - pl.int_range(pl.len())) / SIMULATED_RATE
    )
    return log[:SIMULATED_TRAINING_EVENTS], log[SIMULATED_TRAINING_EVENTS:]


class ShiftScorer:
    """Scores lists for the `cases` of `sessions`, which are those of a test log of `generate_shift_logs`."""

    def __init__(self, sessions: pl.DataFrame, cases: NextItemCases) -> None:
        self._cases, self._item_ids = cases, sessions.sort("timestamp")["item_id"].to_list()
        self._event_indices = sessions["timestamp"].to_numpy().argsort().argsort()  # in time order, for each row

    def compute_hit_rates(self, lists: Ints) -> HitRates:
        is_hit = find_target_ranks(self._cases, lists) != MISS_RANK
        windows = (self._event_indices[self._cases.target_rows] - EVENTS_BEFORE_SHIFT) // WINDOW_SIZE
        after_shift = [is_hit[windows == window].mean() for window in range(windows.max() + 1)]
        return HitRates(is_hit[windows < 0].mean(), after_shift)

    def predict_with_popularity(self, count: int) -> Ints:
        """Return, for each case, the items most viewed in the last POPULARITY_WINDOW_SIZE events, but the current."""
        lists, view_counts = np.zeros((len(self._item_ids), count), np.int64), Counter[str]()
        for index, item_id in enumerate(self._item_ids):
            view_counts[item_id] += 1
            if index >= POPULARITY_WINDOW_SIZE:
                view_counts[self._item_ids[index - POPULARITY_WINDOW_SIZE]] -= 1
            popular_ids = [each for each, _ in view_counts.most_common(count + 1) if each != item_id][:count]
            lists[index, : len(popular_ids)] = self._cases.item_table.get_indices(popular_ids)
        return lists[self._event_indices[self._cases.target_rows - 1]]

"""Live popularity, transition and co-visit counts for every item, decayed by event time, in bounded memory."""

import time
from collections.abc import Collection, Sequence
from itertools import batched, chain, repeat
from typing import NamedTuple

import numpy as np

from nextpick.serving.online.candidates import MIN_VISITOR_COUNT
from nextpick.serving.online.clock import MAX_LATENESS_SECONDS, StreamClock
from nextpick.serving.online.count_tables import (
    LONG,
    PAIR_DECAY_RATES,
    RECENT,
    allocate_tables,
    clear_slots,
    count_paths,
)
from nextpick.serving.online.observations import CONTEXT_LENGTH, Observation
from nextpick.utils.arrays import Floats, Int32s, Ints, unflatten_rows

# Item ids with their fractions of recent interactions, most popular first.
PopularityRanking = list[tuple[str, float]]

MAX_ITEMS = 1 << 18  # about 1.2 kB each; beyond this, the least popular are evicted
ID_BYTES_PER_SLOT = 160  # the mean that is budgeted; with longer ids, eviction starts at fewer items
EVICTED_FRACTION = 1 / 8
MAX_MARKETS = 64
HALF_LIFE_OBSERVATIONS = 1000
HALF_LIFE_SECONDS = np.array([np.inf, 2 * 60, 15 * 60, 2 * 3600])  # by decay rate
MAX_SCALE_EXPONENT = 40  # keeps stored counts within float32
MAX_LEAD_SECONDS = 60  # an event that is further ahead of the clock gains no more weight
RANKING_LENGTH = 540  # the longest list, plus the items of a whole session that it may exclude
MAX_RANKING_AGE_SECONDS = 1


class CachedRanking(NamedTuple):
    ranking: PopularityRanking
    observation_count: int
    monotonic_time: float


class OnlineCounts:
    """Decay is forward: a new observation is weighted up by `scales`, so that stored counts need not be touched."""

    def __init__(self, max_items: int = MAX_ITEMS) -> None:
        self.tables = allocate_tables(max_items)
        self.item_ids: list[str] = [""]  # by slot
        self.slots: dict[str, int] = {}
        self.allocation_count = 0
        self.allocation_numbers = np.zeros(max_items, np.int64)  # by slot: `allocation_count` when it got its item
        self.observation_count = 0
        self._max_items, self._free_slots = max_items, list[int]()
        self._id_byte_count = 0  # the memory of the keys of `slots`
        self._clock = StreamClock()
        self._exponents = np.zeros(len(HALF_LIFE_SECONDS))  # half-lives since each rate was last rescaled
        self._total_weights = np.zeros(len(HALF_LIFE_SECONDS))
        # By slot, at the rate LONG. The key None is for all markets; for the others, slot 0 has the total.
        self._market_popularity: dict[str | None, Floats] = {None: np.zeros(max_items, np.float32)}
        self._rankings: dict[str | None, CachedRanking] = {}

    @property
    def scales(self) -> Floats:
        """By decay rate, the stored value of a count of 1."""
        return np.exp2(self._exponents).astype(np.float32)

    @property
    def total_counts(self) -> Floats:
        """By decay rate, the count of all items."""
        return (self._total_weights / self.scales).astype(np.float32)

    def add_observations(self, observations: Sequence[Observation], is_trending: bool = True) -> None:
        """Without `is_trending`, the `observations` inform the ranker and not `get_ranking`."""
        # One eviction must free enough slots for a whole chunk.
        chunk_size = min(HALF_LIFE_OBSERVATIONS, int(self._max_items * EVICTED_FRACTION) // (1 + CONTEXT_LENGTH))
        for chunk in batched(observations, chunk_size, strict=False):
            self._add_chunk(chunk, is_trending)

    def get_slots(self, item_ids: Sequence[Collection[str]], min_width: int = 0) -> Int32s:
        """Return rows of item ids as [rows, any] slots, with 0 for padding and for an item that has no slot."""
        slots = np.fromiter(map(self.slots.get, chain.from_iterable(item_ids), repeat(0)), np.int32)
        return unflatten_rows(slots, np.fromiter(map(len, item_ids), np.int64, len(item_ids)), np.int32, min_width)

    def has_several_visitors(self, item_id: str) -> bool:
        return bool(self.tables.visitor_tags[self.slots.get(item_id, 0), MIN_VISITOR_COUNT - 1])

    def get_ranking(self, market: str | None = None) -> PopularityRanking:
        """Return the trending items of `market`, then those of all markets. It is the same list until it changes."""
        market = market if market in self._market_popularity else None
        if cached := self._rankings.get(market):
            # Sorting costs in proportion to the items, so it waits for a comparable number of observations.
            added_count = self.observation_count - cached.observation_count
            is_old = time.monotonic() - cached.monotonic_time > MAX_RANKING_AGE_SECONDS
            is_short = len(cached.ranking) < RANKING_LENGTH
            if not added_count or not (is_old or is_short or added_count * 10 > len(self.item_ids)):
                return cached.ranking
        ranking = self._rank_items(self._market_popularity[market][: len(self.item_ids)])
        if market is not None:
            fractions = dict(ranking)
            others = [(item_id, 0.0) for item_id, _ in self.get_ranking() if item_id not in fractions]
            ranking = [*fractions.items(), *others][:RANKING_LENGTH]
        self._rankings[market] = CachedRanking(ranking, self.observation_count, time.monotonic())
        return ranking

    def _rank_items(self, popularity: Floats) -> PopularityRanking:
        slots = 1 + find_largest(popularity[1:], RANKING_LENGTH)
        fractions = (popularity[slots] / popularity[1:].sum(dtype=np.float64)).round(8)
        ranking = zip(map(self.item_ids.__getitem__, slots.tolist()), fractions.tolist(), strict=True)
        return sorted(ranking, key=lambda entry: (-entry[1], entry[0]))  # slots differ between workers, and ids do not

    def _add_chunk(self, observations: Sequence[Observation], is_trending: bool) -> None:
        timestamps = [observation.timestamp for observation in observations]
        session_starts = [each.timestamp for each in observations if len(each.item_ids) == 1]
        elapsed_seconds = self._clock.advance_time(timestamps, session_starts, float(self.total_counts[LONG]))
        self._exponents += elapsed_seconds / HALF_LIFE_SECONDS
        lead_seconds = np.minimum(np.array(timestamps) - self._clock.time, MAX_LEAD_SECONDS)
        # Stale events have no weight, so a backfill must not decay the counts of live ones.
        self._exponents[RECENT] += np.count_nonzero(lead_seconds >= -MAX_LATENESS_SECONDS) / HALF_LIFE_OBSERVATIONS
        for rate in np.flatnonzero(self._exponents > MAX_SCALE_EXPONENT).tolist():
            self._rescale_counts(rate)
        exponents = lead_seconds[:, None] / HALF_LIFE_SECONDS
        exponents[:, RECENT] = exponents[:, LONG]  # so that a backfill of old events is not recent
        weights = np.exp2(exponents + self._exponents).astype(np.float32)
        item_ids = [observation.item_ids for observation in observations]
        self._allocate_slots(item_ids)
        paths = self.get_slots(item_ids, min_width=2)
        tags = np.array([observation.visitor_tag for observation in observations], np.uint16)
        is_counted = count_paths(self.tables, paths, tags, weights)
        self._total_weights += is_counted @ weights
        self.observation_count += len(observations)
        if not is_trending:
            return
        np.add.at(self._market_popularity[None], paths[:, 0], weights[:, LONG] * is_counted)
        for row, observation in enumerate(observations):
            if observation.market and is_counted[row]:
                popularity, weight = self._get_market_popularity(observation.market), weights[row, LONG]
                popularity[0] += weight
                popularity[paths[row, 0]] += weight

    def _get_market_popularity(self, market: str) -> Floats:
        markets = self._market_popularity
        if market not in markets:
            if len(markets) > MAX_MARKETS:
                del markets[smallest := min(filter(None, markets), key=lambda name: markets[name][0])]
                self._rankings.pop(smallest, None)
            markets[market] = np.zeros(self._max_items, np.float32)
        return markets[market]

    def _allocate_slots(self, item_ids: Sequence[Sequence[str]]) -> None:
        required_ids = dict.fromkeys(chain.from_iterable(item_ids))
        new_ids = [item_id for item_id in required_ids if item_id not in self.slots]
        self._id_byte_count += sum(map(_get_id_size, new_ids))
        item_count = len(self.slots) + len(new_ids)
        if item_count >= self._max_items or self._id_byte_count > self._max_items * ID_BYTES_PER_SLOT:
            required_slots = [self.slots.get(item_id, 0) for item_id in required_ids]
            self._evict_items(int(item_count * EVICTED_FRACTION), required_slots)
        for item_id in new_ids:
            if not self._free_slots:
                self._free_slots.append(len(self.item_ids))
                self.item_ids.append("")
            self.slots[item_id] = slot = self._free_slots.pop()
            self.allocation_count += 1
            self.item_ids[slot], self.allocation_numbers[slot] = item_id, self.allocation_count

    def _evict_items(self, count: int, required_slots: list[int]) -> None:
        popularity = self.tables.popularity[: len(self.item_ids), :, LONG].sum(axis=1)
        popularity[[0, *required_slots, *self._free_slots]] = np.inf
        count = min(count, int(np.isfinite(popularity).sum()))
        slots = popularity.argpartition(count)[:count]
        is_freed = np.zeros(len(popularity), np.bool_)
        is_freed[slots] = True
        clear_slots(self.tables, is_freed)
        for market_popularity in self._market_popularity.values():
            market_popularity[slots] = 0
        for slot in slots.tolist():
            del self.slots[item_id := self.item_ids[slot]]
            self._id_byte_count -= _get_id_size(item_id)
            self.item_ids[slot] = ""
        self._free_slots += slots.tolist()

    def _rescale_counts(self, rate: int) -> None:
        # The floor keeps the order of old counts after a long pause, where the true factor would underflow.
        factor = np.float32(np.exp2(-min(self._exponents[rate], 2 * MAX_SCALE_EXPONENT)))
        used = slice(len(self.item_ids))
        self._exponents[rate] = 0
        self._total_weights[rate] *= factor
        self.tables.popularity[used, :, rate] *= factor
        for kind, pair_rate in enumerate(PAIR_DECAY_RATES):
            if pair_rate == rate:
                self.tables.pair_counts[used, kind] *= factor
        if rate == LONG:
            for market_popularity in self._market_popularity.values():
                market_popularity[used] *= factor


def _get_id_size(item_id: str) -> int:
    """Return the bytes of its characters, at worst. `sys.getsizeof` would change once it has been encoded."""
    return len(item_id) * (1 if item_id.isascii() else 8)


def find_largest(values: Floats, count: int) -> Ints:
    """Return the indices of up to `count` of the largest positive `values`, in no particular order."""
    indices = np.flatnonzero(values > 0)
    return indices if len(indices) <= count else indices[values[indices].argpartition(-count)[-count:]]

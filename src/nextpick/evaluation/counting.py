"""The baseline of the task `stream`: decayed transition counts plus recent popularity, with no trained model."""

from collections import defaultdict
from collections.abc import Collection
from heapq import nlargest

from nextpick.evaluation.baselines import POPULARITY_WEIGHT
from nextpick.sessions.session import MAX_SESSION_EVENTS

TRANSITION_HALF_LIFE_SECONDS, POPULARITY_HALF_LIFE_SECONDS = 3600, 600
FIRST_EVENT_WEIGHT = 0.2  # a session's first item comes from elsewhere, so it says less about the next one
MAX_SCALE_EXPONENT = 500  # keeps stored counts within float64


class CountingBaseline:
    """Decay is forward: a later event gets a larger weight, so stored counts need not be touched."""

    def __init__(self, count: int) -> None:
        """`count` is the length of a list."""
        self._count = count
        self._transitions: defaultdict[str, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
        self._popularity: defaultdict[str, float] = defaultdict(float)
        self._popular_item_ids: dict[str, None] = {}  # enough to fill a list that excludes a whole session
        self._total_popularity, self._transition_scale, self._reference_time = 0.0, 1.0, 0.0

    def add_event(self, item_id: str, previous_item_id: str | None, timestamp: float) -> None:
        """Count an event. `timestamp` must not decrease from one call to the next."""
        if timestamp - self._reference_time > MAX_SCALE_EXPONENT * POPULARITY_HALF_LIFE_SECONDS:
            self._rescale_counts(timestamp)
        elapsed_seconds = timestamp - self._reference_time
        self._transition_scale = 2 ** (elapsed_seconds / TRANSITION_HALF_LIFE_SECONDS)
        weight = 2 ** (elapsed_seconds / POPULARITY_HALF_LIFE_SECONDS)
        if previous_item_id is None:
            weight *= FIRST_EVENT_WEIGHT
        else:
            self._transitions[previous_item_id][item_id] += self._transition_scale
        self._popularity[item_id] += weight
        self._total_popularity += weight
        self._popular_item_ids[item_id] = None
        if len(self._popular_item_ids) > self._count + MAX_SESSION_EVENTS:
            del self._popular_item_ids[min(self._popular_item_ids, key=self._popularity.__getitem__)]

    def recommend_items(self, item_id: str, excluded_item_ids: Collection[str]) -> list[str]:
        """Return the likeliest items to follow `item_id`, best first."""
        transitions, popularity = self._transitions[item_id], self._popularity
        weight = POPULARITY_WEIGHT * self._transition_scale / (self._total_popularity or 1)
        scores = {
            candidate: transitions.get(candidate, 0) + weight * popularity[candidate]
            for candidate in (*transitions, *self._popular_item_ids)
            if candidate not in excluded_item_ids
        }
        return nlargest(self._count, scores, key=scores.__getitem__)

    def _rescale_counts(self, reference_time: float) -> None:
        elapsed_seconds, self._reference_time = reference_time - self._reference_time, reference_time
        popularity_factor = 0.5 ** (elapsed_seconds / POPULARITY_HALF_LIFE_SECONDS)
        self._total_popularity *= popularity_factor
        for item_id in self._popularity:
            self._popularity[item_id] *= popularity_factor
        transition_factor = 0.5 ** (elapsed_seconds / TRANSITION_HALF_LIFE_SECONDS)
        for transitions in self._transitions.values():
            for item_id in transitions:
                transitions[item_id] *= transition_factor

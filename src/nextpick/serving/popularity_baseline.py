"""The baseline of the online metrics: whether a list of the trending items would have held an event's item."""

from collections.abc import Sequence
from itertools import islice

from nextpick.config.feeds import Exclude
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.online.counts import MAX_MARKETS
from nextpick.serving.reranking.trending import TrendingItems
from nextpick.sessions.session import MAX_SESSION_EVENTS

MAX_CASES_PER_BATCH = 8  # so that a busy worker scores a sample, and an idle one every case
MAX_REFRESH_INTERVAL = 500  # events


class PopularityBaseline:
    """It scores against a copy of the ranking from an earlier batch, which has not counted the event itself."""

    def __init__(self, trending: TrendingItems, groups: ItemGroups, exclude: Exclude, count: int) -> None:
        self._trending, self._groups, self._exclude, self._count = trending, groups, exclude, count
        self._ranks: dict[str | None, dict[str, int]] = {}  # by market and item id, from 0
        self._markets: dict[str | None, None] = {}  # of the queries since the last refresh
        self._event_count = self._refresh_event_count = 0

    def score_case(self, query: RecommendationQuery) -> bool | None:
        """Return whether the item in view was trending, after exclusions, or None if its market has no ranking yet."""
        if (ranks := self._ranks.get(query.market)) is None or not query.viewed:
            return None
        if (rank := ranks.get(item_id := self._groups.get_primary_id(query.viewed.item_id))) is None:
            return False
        earlier = {"seen": query.session[:-1], "current": query.session[-2:-1], "none": ()}[self._exclude]
        excluded_ids = {self._groups.get_primary_id(each.item_id) for each in earlier}
        skipped_count = sum(ranks.get(each, rank) < rank for each in excluded_ids)
        return item_id not in excluded_ids and rank - skipped_count < self._count

    def end_batch(self, queries: Sequence[RecommendationQuery]) -> None:
        """Refresh the rankings at growing intervals, up to MAX_REFRESH_INTERVAL."""
        self._event_count += len(queries)
        self._markets.update((query.market, None) for query in queries[:MAX_CASES_PER_BATCH])
        if self._event_count >= self._refresh_event_count:
            self._refresh_event_count = self._event_count + min(self._event_count // 10, MAX_REFRESH_INTERVAL)
            self._ranks = {market: self._copy_ranks(market) for market in islice(self._markets, MAX_MARKETS)}
            self._markets.clear()

    def _copy_ranks(self, market: str | None) -> dict[str, int]:
        ranking = self._trending.get_ranking(market)[: self._count + MAX_SESSION_EVENTS]
        return {item_id: rank for rank, (item_id, _) in enumerate(ranking)}

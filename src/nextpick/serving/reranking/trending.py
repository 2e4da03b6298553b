"""Trending items, which fill a list when the models cannot."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from nextpick.serving.online.counts import MAX_MARKETS, OnlineCounts, PopularityRanking


class TrendingItems(Protocol):
    def get_ranking(self, market: str | None = None) -> PopularityRanking:
        """Return the same list for as long as the ranking is unchanged."""


class FixedTrendingItems(NamedTuple):
    """For a pipeline that sees no stream."""

    ranking: PopularityRanking

    def get_ranking(self, market: str | None = None) -> PopularityRanking:
        return self.ranking


class ConfirmedTrendingItems:
    """The ranking of `counts`, without the ids that one visitor may have invented."""

    def __init__(self, counts: OnlineCounts, is_known: Callable[[str], bool]) -> None:
        self._counts, self._is_known = counts, is_known
        self._rankings: dict[str | None, tuple[PopularityRanking, PopularityRanking]] = {}  # unfiltered and filtered

    def get_ranking(self, market: str | None = None) -> PopularityRanking:
        ranking, cached = self._counts.get_ranking(market), self._rankings.get(market)
        if not cached or cached[0] is not ranking:
            if len(self._rankings) > MAX_MARKETS:  # requests can name any number of markets
                self._rankings.clear()
            has_several_visitors, is_known = self._counts.has_several_visitors, self._is_known
            confirmed = [entry for entry in ranking if has_several_visitors(entry[0]) or is_known(entry[0])]
            cached = self._rankings[market] = ranking, confirmed
        return cached[1]

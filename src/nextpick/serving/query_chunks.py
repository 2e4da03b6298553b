"""The part of a batch that is encoded, retrieved and reranked together."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.ensemble import EncodedQueryBatch


class QueryChunk(NamedTuple):
    """The queries at `query_indices`. `encoded` is None if the pipeline has no release."""

    query_indices: Sequence[int]
    encoded: EncodedQueryBatch | None
    excluded_item_ids: Sequence[Collection[str]]
    queries: Sequence[RecommendationQuery]  # as `FeedbackResolver` has resolved them

    def select_rows(self, rows: list[int]) -> QueryChunk:
        """Return the queries at the ascending `rows`."""
        return QueryChunk(
            [self.query_indices[row] for row in rows],
            None if self.encoded is None else self.encoded.select_rows_with_negatives(np.array(rows)),
            [self.excluded_item_ids[row] for row in rows],
            [self.queries[row] for row in rows],
        )

    def split_by_market(self, catalogue: ReleaseCatalogue) -> Iterator[tuple[str | None, QueryChunk]]:
        """Yield the queries of each market for which `catalogue` has overrides, and all others under None."""
        if not catalogue.has_markets:
            yield None, self
            return
        markets = [query.market for query in self.queries]
        known_markets = {market: market if catalogue.has_market(market) else None for market in set(markets)}
        rows_by_market: defaultdict[str | None, list[int]] = defaultdict(list)
        for row, market in enumerate(markets):
            rows_by_market[known_markets[market]].append(row)
        for market, rows in rows_by_market.items():
            yield market, self if len(rows_by_market) == 1 else self.select_rows(rows)

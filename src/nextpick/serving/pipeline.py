"""The recommendation pipeline, which Kafka, HTTP, `Recommender`, shadows, the gate and `evaluate` all call."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from nextpick.config.feeds import Feed
from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.serving.batches import RankedBatch, RecommendationQuery
from nextpick.serving.carts import CartResolver
from nextpick.serving.catalogue.cold_start import ColdStartItems
from nextpick.serving.catalogue.item_groups import ItemGroups
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.constrained_search import search_with_constraints
from nextpick.serving.ensemble import EncodedQueryBatch
from nextpick.serving.feedback import FeedbackResolver
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.candidates import RELEASE_CANDIDATE_COUNT
from nextpick.serving.online.counts import OnlineCounts
from nextpick.serving.online.model import RankerModel
from nextpick.serving.online.ranker import OnlineRanker, append_items
from nextpick.serving.query_chunks import QueryChunk
from nextpick.serving.reranking.compiled_rules import CompiledRules
from nextpick.serving.reranking.dissimilar_items import add_dissimilar_candidates
from nextpick.serving.reranking.exclusions import ExclusionPolicy
from nextpick.serving.reranking.list_constraints import ListConstraints
from nextpick.serving.reranking.reranker import CandidateBatch, Reranker
from nextpick.serving.reranking.rules_cache import RulesCache
from nextpick.serving.reranking.trending import ConfirmedTrendingItems, FixedTrendingItems, TrendingItems
from nextpick.serving.retrieval.base import ScoredItems

# Multiples of the list length to retrieve: when rules reorder it, and when `at_most` then leaves it short.
REORDER_FACTOR, EXTENDED_REORDER_FACTOR = 5, 50


class RecommendationPipeline:
    """Serves one feed from one release or, with no release, from trending items alone."""

    def __init__(
        self,
        release: LoadedRelease | None,
        feed: Feed,
        settings: Settings,
        catalogue: ReleaseCatalogue,
        trending: TrendingItems,
        ranker: OnlineRanker | None = None,
        groups: ItemGroups | None = None,
        counts: OnlineCounts | None = None,
    ) -> None:
        self.ranker, self.counts = ranker, counts
        self.release, self.release_id, self.catalogue = release, release.id if release else None, catalogue
        self.groups = groups or ItemGroups(catalogue, release, {})
        self.cold_start = ColdStartItems(release.index, catalogue, self.groups) if release else None
        self._reranker = Reranker(release, self.cold_start, trending, settings.explore, settings.seed)
        resolver_class = CartResolver if feed.based_on == "cart" else FeedbackResolver
        self.feedback, self.trending = resolver_class(release, feed, settings, self.groups), trending
        has_ratings = release is not None and release.index.vocabulary.has_ratings
        self.exclude = feed.exclude or settings.exclude
        self._exclusions = ExclusionPolicy(self.exclude, self.feedback.event_types, has_ratings)
        self.set_rules(feed.rules)

    def set_rules(self, rules: Rules) -> None:
        self.rules = rules
        self._rules_cache = RulesCache(rules, self.catalogue, self.release, self.cold_start, self.groups)

    def recommend_batch(
        self,
        queries: Sequence[RecommendationQuery],
        count: int,
        rules: Rules | None = None,
        overfetch_count: int = 0,
        excluded_item_ids: Sequence[Collection[str]] | None = None,
    ) -> RankedBatch:
        """Return `count` items for each of `queries`. `rules` apply in addition to the feed's.

        For evaluation, `overfetch_count` lengthens each list without changing the search method that `count`
        selects, and `excluded_item_ids` replaces the exclusions of each query.
        """
        batches, query_indices = [], []
        for whole_chunk in self.encode_queries(queries, self.excludes_bought(rules), excluded_item_ids):
            for chunk, compiled_rules, constraints in self._split_by_market(queries, whole_chunk, rules):
                candidates = self._retrieve_candidates(chunk, count, overfetch_count, compiled_rules, constraints)
                length = count + overfetch_count
                batches.append(self._reranker.apply_rules(chunk, candidates, length, compiled_rules, constraints))
                query_indices.append(chunk.query_indices)
        return RankedBatch.merge_batches(batches, query_indices)

    def encode_queries(
        self,
        queries: Sequence[RecommendationQuery],
        exclude_bought: bool = False,
        excluded_item_ids: Sequence[Collection[str]] | None = None,
    ) -> Iterator[QueryChunk]:
        """Encode `queries`, in chunks of bounded memory, together with the items that each excludes."""
        self.groups.sync_with_catalogue()
        release, users, queries = self.release, self.catalogue.topic.users, self.feedback.resolve_queries(queries)
        chunks = release.split_queries(queries) if release else [(range(len(queries)), queries, [{}] * len(queries))]
        for indices, chunk, histories in chunks:
            if excluded_item_ids is None:
                excluded = self._exclusions.find_excluded_items(chunk, histories, exclude_bought)
                if self.exclude == "none" and self.groups.has_groups:
                    excluded = list(map(self._add_variants_in_view, chunk, excluded, strict=True))
            else:
                excluded = [excluded_item_ids[index] for index in indices]
            encoded = release.encode_queries(chunk, histories, users, excluded) if release else None
            yield QueryChunk(indices, encoded, excluded, chunk)

    def list_online_items(
        self, queries: Sequence[RecommendationQuery], whole_chunk: QueryChunk, rules: Rules | None
    ) -> dict[int, list[str]]:
        """Return, by index in `queries`, the online ranker's best items for `whole_chunk`, or none if it is inactive.

        They are as yet without pins, boosts, exploration and backfill.
        """
        lists: dict[int, list[str]] = {}
        if self.release and self.ranker and self.ranker.is_active:
            for chunk, compiled_rules, constraints in self._split_by_market(queries, whole_chunk, rules):
                candidates = self._retrieve_candidates(chunk, RELEASE_CANDIDATE_COUNT, 0, compiled_rules, constraints)
                for row, index in enumerate(chunk.query_indices):
                    lists[index] = candidates.list_item_ids(candidates.get_row(row).item_indices, self.release.item_ids)
        return lists

    def get_compiled_rules(self, query: RecommendationQuery, rules: Rules | None) -> CompiledRules:
        """Return the feed's rules and the request's `rules`, for the market and the item in view of `query`."""
        compiled_rules = self._rules_cache.compile_rules(rules, query.market)
        return compiled_rules.restrict_to_pool(compiled_rules.find_pool(query))

    def excludes_bought(self, rules: Rules | None) -> bool:
        """Return whether the feed's rules or the request's `rules` have `exclude_bought`."""
        return self.rules.exclude_bought or bool(rules and rules.exclude_bought)

    def _split_by_market(
        self, queries: Sequence[RecommendationQuery], whole_chunk: QueryChunk, rules: Rules | None
    ) -> Iterator[tuple[QueryChunk, CompiledRules, ListConstraints | None]]:
        """Yield each market's part of `whole_chunk`, which was encoded from `queries`, with its rules."""
        for market, chunk in whole_chunk.split_by_market(self.catalogue):
            compiled_rules = self._rules_cache.compile_rules(rules, market)
            # A negative event's item is in view, although `chunk.queries` no longer end with it.
            unresolved_queries = map(queries.__getitem__, chunk.query_indices)
            yield chunk, compiled_rules, compiled_rules.build_constraints(unresolved_queries, chunk.excluded_item_ids)

    def _retrieve_candidates(
        self,
        chunk: QueryChunk,
        count: int,
        overfetch_count: int,
        rules: CompiledRules,
        constraints: ListConstraints | None,
    ) -> CandidateBatch:
        if not self.release or chunk.encoded is None:
            return CandidateBatch.create_empty(len(chunk.query_indices), count + overfetch_count)
        ensemble, encoded = self.release.ensemble, chunk.encoded
        depth = count * REORDER_FACTOR if rules.reorders else count
        # The ranker adds items from outside a query's pool, which would displace those within it.
        ranker, width = None if rules.pools else self.ranker, depth + overfetch_count
        if ranker:
            overfetch_count = max(overfetch_count, RELEASE_CANDIDATE_COUNT - depth)
        scored = search_with_constraints(ensemble, encoded, count, depth, overfetch_count, rules, constraints)
        candidates = CandidateBatch(scored, ensemble.get_model_names(encoded), encoded.recent_items)
        if encoded.negatives and not rules.pools:
            backfill = rules.iter_backfill_items(self.trending.get_ranking(rules.market))
            add_dissimilar_candidates(candidates, self.release, encoded, backfill)
        if ranker:
            candidates = ranker.rank_candidates(chunk.queries, chunk.excluded_item_ids, candidates, rules, count)
        if constraints:
            candidates.scored = constraints.select_items(candidates.scored, candidates.extra_item_ids, width)
        if rules.caps:
            self._extend_capped_rows(candidates, encoded, count, rules, constraints)
        return candidates

    def _extend_capped_rows(
        self,
        candidates: CandidateBatch,
        encoded: EncodedQueryBatch,
        count: int,
        rules: CompiledRules,
        constraints: ListConstraints | None,
    ) -> None:
        """Retrieve a longer ranking for each query whose list `at_most` leaves short."""
        assert self.release is not None
        item_indices, depth = candidates.scored.item_indices, count * EXTENDED_REORDER_FACTOR
        # A ranking that has lost siblings may be incomplete although it is short.
        rows = np.flatnonzero(item_indices[:, 0 if rules.groups.has_groups else -1]).tolist()
        lists = (candidates.list_item_ids(item_indices[row], self.release.item_ids) for row in rows)
        capped = (rules.select_within_caps(filter(None, item_ids), (), count) for item_ids in lists)
        if not (short_rows := [row for row, items in zip(rows, capped, strict=True) if len(items) < count]):
            return
        encoded = encoded.select_rows(np.array(short_rows))
        constraints = constraints.select_rows(np.array(short_rows)) if constraints else None
        extended = search_with_constraints(self.release.ensemble, encoded, count, depth, 0, rules, constraints)
        if candidates.release_item_indices is not None:
            extended = append_items(
                ScoredItems._make(each[short_rows] for each in candidates.scored), extended.item_indices
            )
        if constraints:
            extended = constraints.select_items(extended, candidates.extra_item_ids, depth)
        candidates.extended_rows = dict(zip(short_rows, map(ScoredItems, *extended, strict=True), strict=True))

    def _add_variants_in_view(self, query: RecommendationQuery, item_ids: Collection[str]) -> Collection[str]:
        """Return `item_ids` with the items in view that have siblings, which not even `exclude = "none"` allows."""
        in_view = [*query.basket, *([current.item_id] if (current := query.current) else [])]
        return (*item_ids, *filter(self.groups.get_group, in_view))


def build_pipeline(
    release: LoadedRelease | None,
    settings: Settings,
    catalogue: Catalogue | None = None,
    counts: OnlineCounts | None = None,
    feed: Feed | None = None,
    ranker_model: RankerModel | None = None,
) -> RecommendationPipeline:
    """Build a pipeline, allocating rows in `catalogue` for the release's item metadata.

    `feed` defaults to the release's own, and is required if there is no release. The online ranker needs
    `counts` and `ranker_model`.
    """
    feed = feed or (release.feed if release else None)
    assert feed is not None
    release_catalogue = ReleaseCatalogue.allocate_rows(
        catalogue or Catalogue(), release.item_metadata if release else (), release.item_vectors if release else None
    )
    trending = _select_trending_items(counts, release, release_catalogue)
    groups = ItemGroups(release_catalogue, release, release.merged_items if release else {})
    ranker = None
    if release and counts and ranker_model:
        ranker = OnlineRanker(counts, release, release_catalogue, groups, ranker_model, settings.count)
    return RecommendationPipeline(release, feed, settings, release_catalogue, trending, ranker, groups, counts)


def _select_trending_items(
    counts: OnlineCounts | None, release: LoadedRelease | None, catalogue: ReleaseCatalogue
) -> TrendingItems:
    if not counts or not release:  # with no release, the first events are all that there is to recommend
        return counts or FixedTrendingItems([])
    get_item_indices = release.index.get_item_indices
    return ConfirmedTrendingItems(
        counts, lambda each: catalogue.is_described(each) or bool(get_item_indices([each])[0])
    )

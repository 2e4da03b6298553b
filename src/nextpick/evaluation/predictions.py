"""Lists and ratings for test cases, from the exported graphs and the serving pipeline."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nextpick.config.feeds import DEFAULT_FEED, Feed
from nextpick.config.rules import Rules
from nextpick.config.settings import Settings
from nextpick.evaluation.cases import MISS_RANK, Cases, RankingCases
from nextpick.releases.artifacts import Release
from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.catalogue.release_catalogue import ReleaseCatalogue
from nextpick.serving.catalogue.topic_catalogue import Catalogue
from nextpick.serving.ensemble import EncodedQueryBatch
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.online.counts import PopularityRanking
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.reranking.trending import FixedTrendingItems
from nextpick.utils.arrays import Floats, Ints, Mask

CASE_BATCH_SIZE = 4096


class EncodedCases(NamedTuple):
    case_indices: Ints
    encoded: EncodedQueryBatch


class ListPredictor:
    """Recommends for `cases` from `release` with backfill from `popular_items` or, with no release, from them alone."""

    def __init__(
        self,
        cases: RankingCases,
        release: LoadedRelease | None,
        popular_items: PopularityRanking,
        feed: Feed,
        settings: Settings,
    ) -> None:
        self._cases, self._pipeline = cases, _build_pipeline(release, popular_items, feed, settings)
        self._popularity = dict(popular_items)
        self._item_ids = release.item_ids.ids if release else np.array([""], object)
        self._table_indices = cases.item_table.get_indices(self._item_ids)

    def predict_lists(self, count: int) -> Ints:
        """Return [cases, count] indices into the cases' item table, best first, padded with 0.

        A target ranks after every item that it ties with, even beyond the end of the list.
        """
        lists = np.zeros((len(self._cases), count), np.int64)
        for case_indices in _split_cases(len(lists)):
            # One extra item shows a tie across the end of the list.
            lists[case_indices], is_tied = self._recommend_batch(case_indices, count, overfetch_count=1)
            if len(tied := case_indices[is_tied & (self._cases.target_counts[case_indices] > 1)]):
                # With an extra item for every target, the list holds enough other items to displace them all.
                lists[tied], _ = self._recommend_batch(tied, count, int(self._cases.target_counts[tied].max()))
        return lists

    def _recommend_batch(self, case_indices: Ints, count: int, overfetch_count: int) -> tuple[Ints, Mask]:
        """Return the lists, and whether the last item of each ties with the last overfetched item."""
        queries = [self._cases.queries[index] for index in case_indices]
        excluded = _select_exclusions(self._cases.excluded_item_ids, case_indices)
        ranked = self._pipeline.recommend_batch(queries, count, None, overfetch_count, excluded)
        # A negative item index counts from the end of these tables.
        extra_item_ids = np.array(ranked.extra_item_ids[::-1], object)
        item_ids = np.append(self._item_ids, extra_item_ids)
        lists = np.append(self._table_indices, self._cases.item_table.get_indices(extra_item_ids))[ranked.item_indices]
        # Backfill follows every model score and ties only at equal popularity. Items with none have no order to score.
        scores, is_backfill = ranked.scores, np.arange(lists.shape[1]) >= ranked.candidate_counts[:, None]
        popularity = [self._popularity.get(item_id, -np.inf) for item_id in item_ids[ranked.item_indices[is_backfill]]]
        scores[is_backfill] = scores.min(initial=0, where=~is_backfill) - 2 + np.array(popularity)
        lists[np.isneginf(scores)] = 0
        order = np.lexsort((self._cases.find_targets(case_indices, lists) >= 0, -scores))
        lists, scores = np.take_along_axis(lists, order, 1), np.take_along_axis(scores, order, 1)
        return lists[:, :count], (scores[:, count - 1] == scores[:, -1]) & np.isfinite(scores[:, -1])


def predict_lists(cases: RankingCases, release: LoadedRelease, settings: Settings, count: int) -> Ints:
    return ListPredictor(cases, release, release.popular_items, release.feed, settings).predict_lists(count)


def find_target_ranks(cases: RankingCases, lists: Ints) -> Ints:
    """Return each target's rank in the list of its case, from 1, or MISS_RANK."""
    ranks = np.full(len(cases.target_items), MISS_RANK)
    for case_indices in _split_cases(len(lists)):
        targets = cases.find_targets(case_indices, lists[case_indices])
        rows, columns = np.nonzero(targets >= 0)
        ranks[targets[rows, columns]] = 1 + columns
    return ranks


def rank_with_release(cases: RankingCases, release: Release, settings: Settings, count: int = 20) -> Ints:
    """Return each target's rank among the `count` items that `release` recommends on the CPU, or MISS_RANK."""
    return find_target_ranks(cases, predict_lists(cases, LoadedRelease(release, settings), settings, count))


def rank_with_popularity(
    cases: RankingCases, ranking: PopularityRanking, settings: Settings, feed: Feed | None = None, count: int = 20
) -> Ints:
    """Return each target's rank among the first `count` items of `ranking` that `feed` allows, or MISS_RANK."""
    predictor = ListPredictor(cases, None, ranking, feed or settings.get_feed(DEFAULT_FEED), settings)
    return find_target_ranks(cases, predictor.predict_lists(count))


def encode_cases(
    release: LoadedRelease,
    queries: Sequence[RecommendationQuery],
    settings: Settings,
    excluded_item_ids: Sequence[Collection[str]] | None = None,
) -> Iterator[EncodedCases]:
    """Encode each of `queries` once, with the items that the feed, or else `excluded_item_ids`, excludes for it."""
    pipeline = _build_pipeline(release, [], release.feed, settings)
    for indices in _split_cases(len(queries)):
        batch, excluded = [queries[index] for index in indices], _select_exclusions(excluded_item_ids, indices)
        for chunk in pipeline.encode_queries(batch, pipeline.rules.exclude_bought, excluded):
            assert chunk.encoded is not None
            yield EncodedCases(indices[chunk.query_indices], chunk.encoded)


def predict_ratings(release: LoadedRelease, cases: Cases, settings: Settings) -> Floats:
    """Return the rating that `release` predicts for each target."""
    item_indices, ratings = cases.index_targets(release.index), np.empty(len(cases.target_items), np.float32)
    for case_indices, encoded in encode_cases(release, cases.queries, settings):
        targets = cases.get_targets(case_indices)
        predicted = release.ensemble.predict_ratings(encoded, item_indices[targets] * (targets >= 0))
        ratings[targets[targets >= 0]] = predicted[targets >= 0]
    return ratings


def _build_pipeline(
    release: LoadedRelease | None, popular_items: PopularityRanking, feed: Feed, settings: Settings
) -> RecommendationPipeline:
    """Build a pipeline that measures the models: with an empty catalogue, it has no availability and no exploration."""
    catalogue = ReleaseCatalogue.allocate_rows(Catalogue(), ())
    pipeline = RecommendationPipeline(release, feed, settings, catalogue, FixedTrendingItems(popular_items))
    pipeline.set_rules(Rules(exclude_bought=feed.rules.exclude_bought))  # the one rule that needs no catalogue
    return pipeline


def _split_cases(case_count: int) -> list[Ints]:
    return np.split(np.arange(case_count), range(CASE_BATCH_SIZE, case_count, CASE_BATCH_SIZE)) if case_count else []


def _select_exclusions(item_ids: Sequence[Collection[str]] | None, case_indices: Ints) -> list[Collection[str]] | None:
    return None if item_ids is None else [item_ids[index] for index in case_indices]

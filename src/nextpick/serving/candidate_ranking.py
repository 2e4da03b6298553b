"""Orders a caller's own items, such as a category page or search results. Every candidate is returned once."""

from collections.abc import Collection, Iterator, Sequence
from itertools import filterfalse, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from nextpick.config.rules import Rules
from nextpick.serving.batches import FALLBACK_MODEL, RecommendationQuery
from nextpick.serving.paging import Page
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.query_chunks import QueryChunk
from nextpick.serving.reranking.compiled_rules import CompiledRules
from nextpick.serving.serialization import SCORE_DECIMALS
from nextpick.utils.arrays import Floats, Ints, pad_rows


class _ScoredCandidates(NamedTuple):
    """One query's candidates, in the caller's order."""

    item_ids: list[str]
    item_indices: Ints  # 0 for an item that the release lacks
    input_indices: Ints  # a new item has that of its sibling or its proxy, and so that item's score
    scores: Floats | None = None  # None if no model has a signal
    model: str = FALLBACK_MODEL


def rank_candidates(
    pipeline: RecommendationPipeline,
    queries: Sequence[RecommendationQuery],
    candidates: Sequence[list[str]],
    rules: Rules | None,
) -> list[Page]:
    """Order the distinct item ids in each of `candidates` for its query.

    The items that the feed could recommend come first, then the other known items, and then the unknown ids.
    """
    pages: dict[int, Page] = {}
    for chunk in pipeline.encode_queries(queries, pipeline.excludes_bought(rules)):
        scored_rows = _score_candidates(pipeline, chunk, [candidates[index] for index in chunk.query_indices])
        online_lists = pipeline.list_online_items(queries, chunk, rules)
        for index, scored, excluded in zip(chunk.query_indices, scored_rows, chunk.excluded_item_ids, strict=True):
            order, scores, known_count = _sort_candidates(pipeline, queries[index], scored)
            item_ids = list(map(scored.item_ids.__getitem__, order.tolist()))
            known_indices = scored.item_indices[order[:known_count]]
            compiled_rules = pipeline.get_compiled_rules(queries[index], rules)
            eligible_ids = compiled_rules.select_eligible_items(item_ids[:known_count], known_indices)
            first_ids = _apply_rules(eligible_ids, online_lists.get(index, []), excluded, compiled_rules)
            # Scores only order a list, so they stay at their ranks when items move.
            pages[index] = Page(list(dict.fromkeys(first_ids + item_ids)), scores, scored.model)
    return [pages[index] for index in range(len(queries))]


def _score_candidates(
    pipeline: RecommendationPipeline, chunk: QueryChunk, candidates: Sequence[list[str]]
) -> Iterator[_ScoredCandidates]:
    release, encoded = pipeline.release, chunk.encoded
    if not release or encoded is None:
        yield from (_ScoredCandidates(item_ids, *np.zeros((2, len(item_ids)), np.int64)) for item_ids in candidates)
        return
    item_indices = list(map(release.index.get_item_indices, candidates))
    input_indices = list(map(release.index.convert_to_input_indices, candidates, item_indices, strict=True))
    scores, has_signal = release.ensemble.score_items(encoded, pad_rows(input_indices, np.int64))
    for row, model in enumerate(release.ensemble.get_model_names(encoded)):
        fields = candidates[row], item_indices[row], input_indices[row]
        if has_signal[row] and input_indices[row].any():
            yield _ScoredCandidates(*fields, scores[row, : len(candidates[row])], model)
        else:
            yield _ScoredCandidates(*fields)


def _sort_candidates(
    pipeline: RecommendationPipeline, query: RecommendationQuery, scored: _ScoredCandidates
) -> tuple[Ints, list[float], int]:
    """Return the positions of `scored` by model score or else popularity; their scores; and the known count.

    Unknown ids come last.
    """
    item_ids, has_index = scored.item_ids, scored.input_indices > 0
    is_known, unindexed_positions = has_index.copy(), np.flatnonzero(~has_index).tolist()
    is_known[unindexed_positions] = [pipeline.catalogue.is_described(item_ids[each]) for each in unindexed_positions]
    if scored.scores is None or not is_known.all():
        trending = dict(pipeline.trending.get_ranking(query.market))
        is_known[unindexed_positions] |= np.array(
            [item_ids[each] in trending for each in unindexed_positions], np.bool_
        )
    if scored.scores is None:
        primary_ids = pipeline.groups.get_primary_ids(item_ids)
        scores = np.fromiter(map(trending.get, primary_ids, repeat(0.0)), np.float64, len(item_ids))
        session_counts = pipeline.release.session_counts[scored.input_indices] if pipeline.release else 0
        order = np.lexsort([-(session_counts * has_index.astype(np.int64)), -scores, ~is_known])
        return order, scores[order].tolist(), int(is_known.sum())
    scores = np.where(has_index, scored.scores, scored.scores[has_index].min()).astype(np.float64)
    order = np.lexsort([-scores, ~has_index, ~is_known])
    return order, scores[order].round(SCORE_DECIMALS).tolist(), int(is_known.sum())


def _apply_rules(
    item_ids: list[str], online_item_ids: list[str], excluded_item_ids: Collection[str], rules: CompiledRules
) -> list[str]:
    """Return those of the eligible `item_ids` that a list could hold, in its order. A pin occurs twice."""
    excluded = set(excluded_item_ids)
    item_ids = list(filterfalse(excluded.__contains__, item_ids))
    if online_item_ids:  # The ranker names one variant of a group, and the caller may have another.
        ranks = {item_id: rank for rank, item_id in enumerate(rules.groups.get_primary_ids(online_item_ids))}
        item_ranks = map(ranks.get, rules.groups.get_primary_ids(item_ids), repeat(len(online_item_ids)))
        item_ids = [item_id for _, item_id in sorted(zip(item_ranks, item_ids, strict=True), key=itemgetter(0))]
    item_ids = [*filter(item_ids.__contains__, rules.pins), *rules.apply_boosts(item_ids)]
    if rules.caps or rules.groups.has_groups:
        return rules.select_within_caps(item_ids, excluded, len(item_ids))
    return item_ids

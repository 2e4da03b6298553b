"""Explanations: by leave-one-out for the release's items, and by co-visits for those that the online ranker adds."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
from msgspec.structs import replace

from nextpick.serving.batches import RecommendationQuery
from nextpick.serving.online.evidence import weigh_predecessors
from nextpick.serving.online.observations import CONTEXT_LENGTH, list_recent_item_ids
from nextpick.serving.pipeline import RecommendationPipeline
from nextpick.serving.requests import Explanation, RankRequest, RecommendationRequest, RecommendationResponse

MAX_OMITTED_ITEMS = 50  # the newest
MAX_EXPLANATIONS = 3
# In standard deviations. It counts as one more cause, so that a small drop never gets a large weight.
BASELINE_DROP = 0.25
REFERENCE_ITEM_COUNT = 200  # spread over the catalogue, to give each model's scores a scale


def explain_response(
    pipeline: RecommendationPipeline,
    request: RecommendationRequest,
    query: RecommendationQuery,
    response: RecommendationResponse,
) -> None:
    """Set the `titles`, `why` and `from_counts` of `response`."""
    counted = _explain_counted_items(pipeline, request, query, response.items)
    by_release = _explain_by_omission(pipeline, query, response.items)
    response.titles = [pipeline.catalogue.get_title(item_id, query.market) for item_id in response.items]
    response.why = list(map(counted.get, response.items, by_release, strict=True))
    response.from_counts = [item_id in counted for item_id in response.items]


def _explain_counted_items(
    pipeline: RecommendationPipeline,
    request: RecommendationRequest,
    query: RecommendationQuery,
    item_ids: list[str],
) -> dict[str, list[Explanation]]:
    """Explain those `item_ids` that have counts, and that the release alone would not list."""
    if not (item_ids and pipeline.ranker and (counts := pipeline.counts)) or isinstance(request, RankRequest):
        return {}
    ranked = pipeline.recommend_batch([query], (request.offset or 0) + len(item_ids), request.rules)
    if ranked.release_item_indices is None:
        return {}
    release_ids = ranked.item_ids.ids.take(ranked.release_item_indices[0]).tolist()
    other_ids = set(
        pipeline.groups.get_primary_ids([*release_ids, *pipeline.get_compiled_rules(query, request.rules).pins])
    )
    session, get_title = pipeline.feedback.resolve_query(query).session, pipeline.catalogue.get_title
    recent_ids, explanations = list(dict.fromkeys(list_recent_item_ids(session, CONTEXT_LENGTH))), {}
    for item_id, primary_id in zip(item_ids, pipeline.groups.get_primary_ids(item_ids), strict=True):
        weights = weigh_predecessors(counts, recent_ids, item_id)
        if primary_id not in other_ids and (weights or counts.has_several_visitors(item_id)):
            largest = islice(weights.items(), MAX_EXPLANATIONS)
            explanations[item_id] = [Explanation(each, get_title(each), weight, "counts") for each, weight in largest]
    return explanations


def _explain_by_omission(
    pipeline: RecommendationPipeline, query: RecommendationQuery, item_ids: Sequence[str]
) -> list[list[Explanation]]:
    """Return, for each of `item_ids`, the user's items whose omission lowers its score in the release most."""
    release, query = pipeline.release, pipeline.feedback.resolve_query(query)
    input_item_ids = release.build_user_history(query) if release else {}
    positive_item_ids = (item_id for item_id in input_item_ids if item_id not in (query.negative_items or ()))
    history = list(islice(positive_item_ids, MAX_OMITTED_ITEMS))
    if not release or not history or not item_ids:
        return [[] for _ in item_ids]
    item_indices = release.index.get_input_item_indices(item_ids)
    reference_items = np.linspace(1, len(release.item_ids) - 1, REFERENCE_ITEM_COUNT).astype(np.int64)
    candidates = np.concatenate([item_indices, reference_items])
    [full] = pipeline.encode_queries([query])
    assert full.encoded is not None
    component_weights = release.ensemble.get_component_weights(full.encoded)[..., None]
    scores = np.zeros((1 + len(history), len(item_ids)), np.float32)
    for chunk in pipeline.encode_queries([query, *(replace(query, omitted_item_id=item_id) for item_id in history)]):
        assert chunk.encoded is not None
        standard = release.ensemble.compute_standard_scores(chunk.encoded, np.tile(candidates, (len(chunk.encoded), 1)))
        scores[chunk.query_indices] = (standard[..., : len(item_ids)] * component_weights).sum(axis=0)
    drops = (scores[0] - scores[1:]).clip(0).T * (item_indices > 0)[:, None]
    weights = (drops / (drops.sum(axis=1, keepdims=True) + BASELINE_DROP)).astype(np.float64).round(3)
    return [
        [
            Explanation(history[index], pipeline.catalogue.get_title(history[index]), float(row[index]))
            for index in (-row).argsort()[:MAX_EXPLANATIONS]
            if row[index] > 0
        ]
        for row in weights
    ]

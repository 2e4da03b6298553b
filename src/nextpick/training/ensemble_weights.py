"""Fits a weighted feed on validation cases: the weights of its components, and which of them retrieve."""

from collections.abc import Callable
from dataclasses import replace

import msgspec
import numpy as np

from nextpick.config.model_specs import MODEL_SPECS
from nextpick.config.settings import Settings
from nextpick.evaluation.cases import NextItemCases
from nextpick.evaluation.confidence_intervals import estimate_mean
from nextpick.evaluation.predictions import encode_cases
from nextpick.export.index_tuning import MIN_CASE_COUNT, SMALL_CATALOGUE_SIZE
from nextpick.serving.ensemble import Component, Ensemble
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.serving.retrieval.neighbour_retriever import NeighbourRetriever
from nextpick.utils.arrays import Floats
from nextpick.utils.ranking import compute_ndcg

WEIGHT_GRID = 1, 0.5, 2, 0.25, 4, 0.1, 10  # A tie goes to the first.
SWEEP_COUNT = 2
NDCG_CUTOFF = 20
MAX_NDCG_LOSS = 0.0005  # from omitting the searches of item embeddings

Objective = Callable[[Floats], float]  # of the weights; higher is better


def fit_ensemble_weights(release: LoadedRelease, cases: NextItemCases, settings: Settings) -> list[float]:
    """Maximize NDCG by coordinate ascent or, if every component predicts ratings, minimize the squared error."""
    build_objective = _build_rating_objective if release.manifest.predicts_ratings else _build_ranking_objective
    objective = build_objective(release, cases, settings)
    weights = np.ones(len(release.ensemble.components), np.float32)
    for index in [*range(len(weights))] * SWEEP_COUNT:
        is_varied = np.arange(len(weights)) == index
        weights = max((np.where(is_varied, np.float32(weight), weights) for weight in WEIGHT_GRID), key=objective)
    return [round(float(weight), 4) for weight in weights / weights.sum()]


def select_retrieving_components(
    release: LoadedRelease, weights: list[float], cases: NextItemCases, settings: Settings
) -> list[bool]:
    """Return each component's `ComponentSpec.retrieves`.

    A search of item embeddings costs time for every item, so it is omitted where a neighbour model's candidates give
    an NDCG on `cases` that is not significantly lower.
    """
    components = release.ensemble.components
    required, every = [not _is_search_optional(each) for each in components], [True] * len(components)
    has_neighbours = any(isinstance(component.retriever, NeighbourRetriever) for component in components)
    is_large = len(release.item_ids) > SMALL_CATALOGUE_SIZE and len(cases) >= MIN_CASE_COUNT
    if required == every or not has_neighbours or not is_large:
        return every
    ensembles = [_configure_ensemble(release, weights, retrieves) for retrieves in (every, required)]
    target_items, gains = cases.index_targets(release.index), np.zeros((len(ensembles), len(cases)))
    for case_indices, encoded in encode_cases(release, cases.queries, settings):
        for ensemble, ensemble_gains in zip(ensembles, gains, strict=True):
            lists = ensemble.rank_items(encoded, NDCG_CUTOFF).item_indices
            ensemble_gains[case_indices] = compute_ndcg((lists == target_items[case_indices, None]) & (lists > 0), 1)
    loss = estimate_mean(gains[0] - gains[1], np.arange(len(cases)))
    return every if loss.value - loss.margin > MAX_NDCG_LOSS else required


def _is_search_optional(component: Component) -> bool:
    """Return False for a model that may find what no neighbour model does: by metadata, or by the order of events."""
    spec = MODEL_SPECS.get(component.spec.name)
    is_collaborative = spec is not None and not (spec.is_sequential or spec.reads_content or spec.metadata_inputs)
    return (
        is_collaborative and not component.spec.rating_range and not isinstance(component.retriever, NeighbourRetriever)
    )


def _configure_ensemble(release: LoadedRelease, weights: list[float], retrieves: list[bool]) -> Ensemble:
    components = [
        replace(component, spec=msgspec.structs.replace(component.spec, weight=weight, retrieves=is_retrieving))
        for component, weight, is_retrieving in zip(release.ensemble.components, weights, retrieves, strict=True)
    ]
    return Ensemble(components, "weighted", release.index.vocabulary.mean_rating)


def _build_ranking_objective(release: LoadedRelease, cases: NextItemCases, settings: Settings) -> Objective:
    target_items = cases.index_targets(release.index)
    margins = []  # [components, cases, candidates]: each candidate's score minus the target's
    for case_indices, encoded in encode_cases(release, cases.queries, settings):
        candidates, scores = release.ensemble.score_retrieved_items(encoded, NDCG_CUTOFF)
        scores = release.ensemble.standardize_scores(encoded, candidates, scores)
        rows, columns = np.nonzero((candidates == target_items[case_indices, None]) & (candidates > 0))
        margins.append((scores[:, rows] - scores[:, rows, columns][..., None]) * (candidates[rows] > 0))

    def compute_total_ndcg(weights: Floats) -> float:
        positions = np.concatenate([(np.tensordot(weights, margin, 1) > 0).sum(axis=1) for margin in margins])
        return float(compute_ndcg(positions[:, None] == np.arange(NDCG_CUTOFF), 1).sum())

    return compute_total_ndcg


def _build_rating_objective(release: LoadedRelease, cases: NextItemCases, settings: Settings) -> Objective:
    target_items = cases.index_targets(release.index)
    errors = np.tile(cases.get_target_values(release, settings), (len(release.ensemble.components), 1))
    for case_indices, encoded in encode_cases(release, cases.queries, settings):
        scores = release.ensemble.compute_component_scores(encoded, target_items[case_indices, None])
        errors[:, case_indices] -= scores[..., 0]
    return lambda weights: -float(np.nansum(np.square(weights @ errors / weights.sum())))

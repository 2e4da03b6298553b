"""The AUC of a ranking: how many of the other eligible items each target outscores."""

from math import nan

import numpy as np

from nextpick.config.settings import Settings
from nextpick.evaluation.cases import RankingCases
from nextpick.evaluation.confidence_intervals import Doubles
from nextpick.evaluation.predictions import encode_cases
from nextpick.serving.ensemble import EncodedQueryBatch
from nextpick.serving.loaded_release import LoadedRelease
from nextpick.utils.arrays import Floats, Ints, Mask

# Every catalogue item is a negative while that takes at most this many scores. Beyond that, negatives are sampled.
MAX_SCORE_COUNT = 1 << 24
MIN_NEGATIVE_COUNT = 200
SCORE_BATCH_SIZE = 1 << 18


def compute_target_aucs(cases: RankingCases, release: LoadedRelease, settings: Settings) -> Doubles:
    """Return, for each target, the fraction of its case's negatives that score lower, or NaN if there are none."""
    table, rng, aucs = cases.item_table, np.random.default_rng(settings.seed), np.full(len(cases.target_items), nan)
    to_table, to_release = table.get_indices(release.item_ids.ids), release.index.get_item_indices(table.ids)
    negative_count = min(table.catalogue_size, max(MIN_NEGATIVE_COUNT, MAX_SCORE_COUNT // len(cases)))
    for case_indices, encoded in encode_cases(release, cases.queries, settings, cases.excluded_item_ids):
        negatives = 1 + rng.choice(table.catalogue_size, negative_count, replace=False)
        negative_columns = np.full(len(table.ids), negative_count)  # one past the end for any other item
        negative_columns[negatives] = np.arange(negative_count)
        batch_size = max(1, SCORE_BATCH_SIZE // (negative_count + int(cases.target_counts[case_indices].max())))
        for rows in np.split(np.arange(len(encoded)), range(batch_size, len(encoded), batch_size)):
            batch, targets = encoded.select_rows(rows), cases.get_targets(case_indices[rows])
            positives, excluded = cases.target_items[targets] * (targets >= 0), to_table[batch.excluded_items]
            items = np.hstack([positives, np.tile(negatives, (len(rows), 1))])
            scores = _score_items(release, batch, to_release[items])
            positive_scores, negative_scores = np.hsplit(scores, [targets.shape[1]])
            positive_scores[_is_in_row(positives, excluded)] = -np.inf
            is_eligible = np.ones((len(rows), negative_count + 1), bool)
            np.put_along_axis(is_eligible, negative_columns[np.hstack([positives, excluded])], False, 1)
            fractions = compute_fractions_below(positive_scores, negative_scores, is_eligible[:, :-1])
            aucs[targets[targets >= 0]] = fractions[targets >= 0]
    return aucs


def compute_fractions_below(scores: Floats, negative_scores: Floats, is_eligible: Mask) -> Doubles:
    """Return, for `scores` [batch, any], the fraction of the row's eligible `negative_scores` that are lower."""
    eligible_counts = is_eligible.sum(axis=1, keepdims=True)
    negative_scores = np.where(is_eligible, negative_scores, np.float32(np.inf))
    if scores.shape[1] == 1:
        lower_counts = (negative_scores < scores).sum(axis=1, keepdims=True)
    else:
        lower_counts = np.stack(list(map(np.searchsorted, np.sort(negative_scores), scores, strict=True)))
    return lower_counts / np.where(eligible_counts > 0, eligible_counts, nan)


def _score_items(release: LoadedRelease, batch: EncodedQueryBatch, item_indices: Ints) -> Floats:
    """Score `item_indices` [batch, any]. An unknown item scores lowest, and a query with no signal uses popularity."""
    ensemble, weights = release.ensemble, release.ensemble.get_component_weights(batch)
    compute_scores = ensemble.compute_component_scores if len(weights) == 1 else ensemble.compute_standard_scores
    scores = (compute_scores(batch, item_indices) * weights[..., None]).sum(axis=0)
    has_signal = (weights * np.stack([queries.has_signal for queries in batch.components])).sum(axis=0) > 0
    scores = np.where(has_signal[:, None], scores, release.session_counts[item_indices].astype(np.float32))
    return np.where(item_indices > 0, scores, np.float32(-np.inf))


def _is_in_row(items: Ints, other_items: Ints) -> Mask:
    """Return whether each of `items` [batch, any] occurs in the same row of `other_items`."""
    offsets = np.arange(len(items))[:, None] * (1 + max(items.max(initial=0), other_items.max(initial=0)))
    return np.isin(items + offsets, other_items + offsets)

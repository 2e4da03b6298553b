"""The online ranker's features. They are shares and not counts, so that one set of weights suits any traffic."""

from typing import NamedTuple

import numpy as np
from numba import float32, int32, int64

from nextpick.serving.online.candidates import (
    CANDIDATE_COUNT,
    MAPS_TYPE,
    QUERIES_TYPE,
    RELEASE_CANDIDATE_COUNT,
    RankerQueries,
    SlotMaps,
    find_top_successor,
    select_candidates,
)
from nextpick.serving.online.count_tables import (
    COVISITS,
    FIRST,
    LATER,
    LONG,
    MAX_SUCCESSORS,
    MEDIUM,
    RECENT,
    RECENT_TRANSITIONS,
    SHORT,
    TABLES_TYPE,
    TRANSITIONS,
    CountTables,
)
from nextpick.serving.online.counts import OnlineCounts
from nextpick.utils.arrays import Floats, Int32s
from nextpick.utils.jit import compile_eagerly

(
    RECENT_POPULARITY,  # the candidate's share of the later events of sessions
    SHORT_POPULARITY,
    MEDIUM_POPULARITY,
    LONG_POPULARITY,
    SHORT_ENTRY_POPULARITY,  # its share of first events
    LONG_ENTRY_POPULARITY,
    TRANSITION_SHARE,  # its share of the transitions from the current item
    RECENT_TRANSITION_SHARE,
    COVISIT_SHARE,
    EARLIER_COVISIT_SHARE,  # with the items before the current one
    # From items that follow the same items as the current one does. They stand in where that has few counts.
    ALTERNATIVE_TRANSITION_SHARE,
    COPREDECESSOR_SHARE,  # from the items that lead to the top successor of the current item or its alternative
    SIBLING_SHARE,  # from the items that lead to the current one
    SECOND_STEP_SHARE,  # from the current item's top successor
    SMOOTHED_TRANSITION_SHARE,  # tends to RECENT_POPULARITY where there are few transitions
    TRANSITION_LIFT,  # RECENT_POPULARITY, times how much likelier the candidate is after the current item
    COVISIT_LIFT,
    RELEASE_RECIPROCAL_RANK,  # 0 unless the candidate is from the release
    RELEASE_SCORE_MARGIN,  # over the release's last candidate
    TRANSITION_EVIDENCE,  # the count of all transitions from the current item
    IS_KNOWN,  # to the release
    IS_IN_SESSION,
    IS_CURRENT_KNOWN,
    HAS_EARLIER_ITEMS,
    BIAS,
) = range(FEATURE_COUNT := 25)
LOGARITHMIC_FEATURE_COUNT = IS_KNOWN  # those before it pass through `_compress_value`

SHARE_SCALE = np.float32(500)  # a share well below its inverse is as good as 0
RECIPROCAL_RANK_SCALE, SCORE_MARGIN_SCALE = np.float32(100), np.float32(4)
# Counts that are added to the observed ones, so that a share or a ratio of few events says little.
PRIOR_COUNT, LIFT_PRIOR_COUNT, POPULARITY_PRIOR_COUNT = np.float32(5), np.float32(2), np.float32(20)
MIN_RECENT_COUNT = np.float32(0.15)  # of decayed transitions, for a successor to take precedence as a candidate
ONE = np.float32(1)


class Candidates(NamedTuple):
    keys: Int32s  # [batch, CANDIDATE_COUNT]; see `select_candidates`
    features: Floats  # [batch, FEATURE_COUNT, CANDIDATE_COUNT]


def build_candidates(counts: OnlineCounts, maps: SlotMaps, queries: RankerQueries, popular_slots: Int32s) -> Candidates:
    scales = counts.scales
    keys, slots = select_candidates(counts.tables, maps, queries, popular_slots, MIN_RECENT_COUNT * scales[RECENT])
    share_factors = (SHARE_SCALE / (scales * (counts.total_counts + PRIOR_COUNT))).astype(np.float32)
    return Candidates(keys, _compute_features(counts.tables, scales, share_factors, maps, queries, keys, slots))


@compile_eagerly((float32,))
def _compress_value(value: np.float32) -> np.float32:
    """Return about log2(1 + `value`) / 4. Unlike `log`, reading the float's bits as an integer is vectorised."""
    return np.float32(np.float32(value + ONE).view(np.int32) - np.int32(127 << 23)) * np.float32(2.0**-25)


@compile_eagerly((TABLES_TYPE, int32, int64, float32, float32, int32[::1], float32[::1]))
def _add_shares(
    tables: CountTables,
    slot: np.int32,
    kind: int,
    scale: np.float32,
    weight: np.float32,
    columns: Int32s,
    feature: Floats,
) -> np.float32:
    """Add each successor's share of the `kind` counts of `slot`, times `weight`, to `feature`. Return their total.

    `scale` is the stored value of a count of 1.
    """
    total = np.float32(0)
    for index in range(MAX_SUCCESSORS):
        total += tables.pair_counts[slot, kind, index] * np.float32(tables.successors[slot, index] != 0)
    factor = weight * SHARE_SCALE / (total + scale * (ONE if kind == RECENT_TRANSITIONS else PRIOR_COUNT))
    for index in range(MAX_SUCCESSORS):
        successor = tables.successors[slot, index]
        if successor == 0:
            break
        column = np.uint32(columns[np.uint32(abs(successor))])
        if column:
            feature[column - np.uint32(1)] += tables.pair_counts[slot, kind, index] * factor
    return total


@compile_eagerly((TABLES_TYPE, float32[::1], int32[::1], int32[::1], float32[:, ::1]))
def _fill_pair_features(
    tables: CountTables, scales: Floats, recent_slots: Int32s, columns: Int32s, features: Floats
) -> None:
    """`columns` has each candidate's column plus 1, by slot. The popularity features must be filled already."""
    current, scale, recent_scale = recent_slots[0], scales[LONG], scales[RECENT]
    transition_total = _add_shares(tables, current, TRANSITIONS, scale, ONE, columns, features[TRANSITION_SHARE])
    covisit_total = _add_shares(tables, current, COVISITS, scale, ONE, columns, features[COVISIT_SHARE])
    for distance in range(1, len(recent_slots)):
        slot, weight = recent_slots[distance], ONE / np.float32(distance)
        if slot:
            _add_shares(tables, slot, COVISITS, scale, weight, columns, features[EARLIER_COVISIT_SHARE])

    _add_shares(tables, current, RECENT_TRANSITIONS, recent_scale, ONE, columns, features[RECENT_TRANSITION_SHARE])
    successor = find_top_successor(tables, current, current)
    _add_shares(tables, successor, RECENT_TRANSITIONS, recent_scale, ONE, columns, features[SECOND_STEP_SHARE])
    for index in range(-1, tables.predecessors.shape[1]):
        predecessor = recent_slots[1] if index < 0 else tables.predecessors[current, index]
        slot, feature = find_top_successor(tables, predecessor, current), features[ALTERNATIVE_TRANSITION_SHARE]
        if slot:
            _add_shares(tables, slot, RECENT_TRANSITIONS, recent_scale, ONE, columns, feature)
        if predecessor:
            _add_shares(tables, predecessor, RECENT_TRANSITIONS, recent_scale, ONE, columns, features[SIBLING_SHARE])
    alternative = find_top_successor(tables, recent_slots[1], current)
    for target in successor, find_top_successor(tables, alternative, current):
        for slot in tables.predecessors[target]:
            if slot:
                _add_shares(tables, slot, RECENT_TRANSITIONS, recent_scale, ONE, columns, features[COPREDECESSOR_SHARE])

    evidence = transition_total / scale
    pair_weight = evidence / (evidence + POPULARITY_PRIOR_COUNT)
    prior, lift_prior = PRIOR_COUNT * scale, SHARE_SCALE * LIFT_PRIOR_COUNT * scale
    transition_prior, covisit_prior = lift_prior / (transition_total + prior), lift_prior / (covisit_total + prior)
    for column in range(CANDIDATE_COUNT):
        popularity, base_share = features[RECENT_POPULARITY, column], features[LONG_POPULARITY, column]
        transitions, covisits = features[TRANSITION_SHARE, column], features[COVISIT_SHARE, column]
        features[SMOOTHED_TRANSITION_SHARE, column] = popularity + pair_weight * (transitions - popularity)
        transition_lift = (transitions + transition_prior) / (base_share + transition_prior)
        features[TRANSITION_LIFT, column] = popularity * transition_lift
        features[COVISIT_LIFT, column] = popularity * (covisits + covisit_prior) / (base_share + covisit_prior)
        features[TRANSITION_EVIDENCE, column] = evidence


@compile_eagerly((TABLES_TYPE, float32[::1], float32[::1], MAPS_TYPE, QUERIES_TYPE, int32[:, ::1], int32[:, ::1]))
def _compute_features(
    tables: CountTables,
    scales: Floats,
    share_factors: Floats,
    maps: SlotMaps,
    queries: RankerQueries,
    keys: Int32s,
    slots: Int32s,
) -> Floats:
    all_features = np.zeros((len(keys), FEATURE_COUNT, CANDIDATE_COUNT), np.float32)
    columns, popularity = maps.columns, tables.popularity
    for row in range(len(keys)):
        features, recent_slots = all_features[row], queries.recent_slots[row]
        for column in range(CANDIDATE_COUNT):
            slot = np.uint32(slots[row, column])
            columns[slot] = column + 1
            features[RECENT_POPULARITY, column] = popularity[slot, LATER, RECENT] * share_factors[RECENT]
            features[SHORT_POPULARITY, column] = popularity[slot, LATER, SHORT] * share_factors[SHORT]
            features[MEDIUM_POPULARITY, column] = popularity[slot, LATER, MEDIUM] * share_factors[MEDIUM]
            features[LONG_POPULARITY, column] = popularity[slot, LATER, LONG] * share_factors[LONG]
            features[SHORT_ENTRY_POPULARITY, column] = popularity[slot, FIRST, SHORT] * share_factors[SHORT]
            features[LONG_ENTRY_POPULARITY, column] = popularity[slot, FIRST, LONG] * share_factors[LONG]
        _fill_pair_features(tables, scales, recent_slots, columns, features)
        for slot in recent_slots:
            if slot and columns[slot]:
                features[IS_IN_SESSION, columns[slot] - 1] = ONE
        for slot in slots[row]:
            columns[slot] = 0

        release_count = 0
        while release_count < RELEASE_CANDIDATE_COUNT and queries.release_items[row, release_count]:
            release_count += 1
        for column in range(release_count):
            margin = queries.release_scores[row, column] - queries.release_scores[row, release_count - 1]
            features[RELEASE_SCORE_MARGIN, column] = min(SCORE_MARGIN_SCALE * margin, SHARE_SCALE) if margin > 0 else 0
            features[RELEASE_RECIPROCAL_RANK, column] = RECIPROCAL_RANK_SCALE / np.float32(column + 1)
        is_current_known, has_earlier_items = maps.item_indices[recent_slots[0]] > 0, recent_slots[1] > 0
        for column in range(CANDIDATE_COUNT):
            features[IS_KNOWN, column], features[IS_CURRENT_KNOWN, column] = keys[row, column] > 0, is_current_known
            features[HAS_EARLIER_ITEMS, column], features[BIAS, column] = has_earlier_items, ONE
        values = features.reshape(-1)
        for index in range(LOGARITHMIC_FEATURE_COUNT * CANDIDATE_COUNT):
            values[index] = _compress_value(values[index])
    return all_features

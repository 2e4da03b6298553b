"""Transition counts, and the calibration that turns them into boosts."""

import numpy as np
import pytest
import torch

from nextpick.data.sequences import EncodedSessions
from nextpick.features.transitions import MAX_SUCCESSOR_COUNT
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import BIAS_COLUMN
from nextpick.models.sequential import transitions
from nextpick.models.sequential.calibration import Calibration
from nextpick.models.sequential.event_sequences import EventSequence
from nextpick.models.sequential.network import SequenceNetwork
from nextpick.models.sequential.transitions import TransitionBatch, TransitionCounts
from nextpick.models.sequential.windows import SessionWindows
from tests.support.sequence_models import build_inputs

ITEM_COUNT = 60
DISTANCE_BINS = slice(5)  # of the features


def build_events(sessions):
    items = np.concatenate(sessions)
    ages = np.linspace(1, 0, len(items), dtype=np.float32)
    return EventSequence(items, np.arange(len(sessions)).repeat(list(map(len, sessions))), ages)


def count_transitions(sessions, is_temporal=False):
    embeddings = np.zeros((ITEM_COUNT + 1, 1), np.float32)
    batches = TransitionCounts([build_events(sessions)], ITEM_COUNT + 1, is_temporal).iter_batches(embeddings)
    return TransitionBatch(*map(np.concatenate, zip(*batches, strict=True)))


def get_counts(pairs, source):
    """Return the counts of each successor of `source`, in order of rank, by distance bin."""
    rows = pairs.sources == source
    counts = np.expm1(pairs.features[rows, DISTANCE_BINS]).round().tolist()
    return dict(zip(pairs.successors[rows].tolist(), counts, strict=True))


def fit_untrained_network(sessions, is_temporal):
    """Calibrate a network that knows nothing on `sessions`, of which the last 300 are held out."""
    torch.manual_seed(0)
    network = SequenceNetwork(Vocabulary(list(map(str, range(ITEM_COUNT))), [], [], False), ["gru"]).eval()
    inputs = build_inputs(sessions[-300:]).flatten(0, 1).numpy()
    windows = SessionWindows(EncodedSessions(inputs, np.arange(0, 600, 2), np.full(300, 2)))
    calibration = Calibration(is_temporal=is_temporal)
    statistics = calibration.compute_statistics([build_events(sessions[:-300])], ITEM_COUNT + 1)
    calibration.fit(network, statistics, windows)
    calibration.apply_to(network, statistics)
    return network, calibration.build_transition_table(network, statistics)


def test_pairs_are_counted_by_distance_within_sessions():
    counts = get_counts(count_transitions([[2, 3, 1, 4, 5, 6, 6], [7, 8], [1, 4]]), 1)
    assert counts == {
        4: [0, 0, 2, 0, 0],
        6: [0, 0, 0, 0, 2],
        3: [0, 1, 0, 0, 0],
        5: [0, 0, 0, 1, 0],
        2: [1, 0, 0, 0, 0],
    }


def test_only_the_most_frequent_successors_are_kept():
    pairs = count_transitions([[1, item] for item in range(2, ITEM_COUNT + 1) for _ in range(item)])
    assert list(get_counts(pairs, 1)) == list(range(ITEM_COUNT, ITEM_COUNT - MAX_SUCCESSOR_COUNT, -1))


@pytest.mark.parametrize(("is_temporal", "expected"), [(True, [3, 2]), (False, [2, 3])])
def test_recent_transition_ranks_first_only_in_a_temporal_log(is_temporal, expected):
    assert list(get_counts(count_transitions([*[[1, 2]] * 50, *[[1, 3]] * 45], is_temporal), 1)) == expected


def test_one_session_cannot_make_a_transition_frequent():
    assert get_counts(count_transitions([[1, 2] * 50]), 1)[2][2] == transitions.MAX_SESSION_WEIGHT


def test_batch_size_does_not_change_counts(monkeypatch):
    sessions = np.random.default_rng(0).integers(1, ITEM_COUNT, (100, 12))
    expected = count_transitions(sessions)
    monkeypatch.setattr(transitions, "EVENT_BATCH_SIZE", 7)
    np.testing.assert_equal(tuple(count_transitions(sessions)), tuple(expected))


def test_boosts_rank_the_successor_that_the_network_does_not_know():
    items = np.random.default_rng(0).integers(1, ITEM_COUNT + 1, 1500)
    network, table = fit_untrained_network(np.column_stack([items, items % ITEM_COUNT + 1]), is_temporal=True)
    embeddings, sources = network.get_normalized_embeddings().numpy(), np.arange(1, ITEM_COUNT + 1)
    scores = embeddings[sources] @ embeddings.T
    scores[sources - 1, sources] = -np.inf
    table.add_boosts(scores, sources[:, None])
    assert scores.argmax(axis=1).tolist() == (sources % ITEM_COUNT + 1).tolist()


@pytest.mark.parametrize("is_temporal", [True, False])
def test_trend_is_fitted_only_in_a_temporal_log(is_temporal):
    sessions = np.random.default_rng(0).integers(1, 30, (1500, 2)) + 30 * (np.arange(1500) > 1000)[:, None]
    network, _ = fit_untrained_network(sessions, is_temporal)
    assert network.item_embeddings[:, BIAS_COLUMN].any() == is_temporal


def test_held_out_items_without_training_events_get_no_boosts():
    _, table = fit_untrained_network(np.array([[1, 2]] * 10 + [[3, 4]] * 300), is_temporal=True)
    assert np.isfinite(table.boosts).all() and not table.boosts[3:].any()


def test_weights_of_a_release_without_transitions_are_inherited():
    stored = np.arange(81, dtype=np.float32)
    calibration = Calibration(stored)
    np.testing.assert_array_equal(calibration.get_weights()[:81], stored)
    assert calibration.log_scale == 24 and not calibration.transition_scorer.output_weights.any()

from functools import cache

import numpy as np
import pytest
import torch

from nextpick.data.sequences import EncodedSessions
from nextpick.features.sequence import ITEM_COLUMN
from nextpick.models.layers import create_zero_embeddings
from nextpick.models.sequential.network import SequenceNetwork, score_all_items
from nextpick.models.sequential.strnn import compute_distance_km, interpolate_deltas
from nextpick.models.sequential.trainer import SequenceTrainer
from nextpick.models.sequential.windows import SessionWindows
from tests.support.sequence_models import (
    COORDINATES,
    LONDON,
    PARIS,
    SYDNEY,
    build_inputs,
    build_vocabulary_with_users,
    create_perturbed_network,
    encode_stepwise,
    encode_whole_sessions,
)
from tests.support.synthetic_events import ignore_progress


def train_strnn(vocabulary, inputs):
    """Train on `inputs` [sessions, steps, columns]."""
    torch.manual_seed(0)
    network, (session_count, step_count, _) = SequenceNetwork(vocabulary, ["strnn"]), inputs.shape
    starts, lengths = np.arange(session_count) * step_count, np.full(session_count, step_count)
    windows = SessionWindows(EncodedSessions(inputs.flatten(0, 1).numpy(), starts, lengths))
    trainer = SequenceTrainer(network, np.ones(len(network.item_embeddings), np.int64), 0, ignore_progress)
    trainer.train_batches("", windows, list(np.random.default_rng(0).integers(session_count, size=(200, 64))), 1, 0)
    return network


@torch.no_grad()
def measure_accuracy(network, inputs):
    """Return the fraction of sessions whose last item ranks first."""
    queries, recent_items = encode_whole_sessions(network, inputs[:, :-1])[:, -1], inputs[:, :-1, ITEM_COLUMN].flip(1)
    top_items = score_all_items(queries, network.get_normalized_embeddings(), recent_items)[:, 1:].argmax(1) + 1
    return (top_items == inputs[:, -1, ITEM_COLUMN]).float().mean()


def test_great_circle_distance_is_accurate_from_metres_to_continents():
    locations = create_perturbed_network("strnn").strnn.locations
    distances = compute_distance_km(locations[1], locations[[2, 4, 5]])
    assert distances.tolist() == pytest.approx([343.6, 16994, 0.0111], rel=0.03)


def test_deltas_interpolate_between_known_positions_only():
    knots = create_zero_embeddings(4, 1).requires_grad_(False)
    knots.weight[1:, 0] = torch.tensor([1.0, 5.0, 2.0])
    deltas = interpolate_deltas(knots, torch.tensor([0, 0.25, 1.5, 1]), torch.tensor([True, True, True, False]))[:, 0]
    assert (deltas / deltas[0]).tolist() == [1, 2, 3.5, 0]


def test_distance_effect_transfers_to_new_coordinates():
    def generate_trips(seed):
        """Item 1 follows two items in one city, and item 2 follows items in different cities."""
        rng = np.random.default_rng(seed)
        cities, pairs = rng.integers(2, size=200), rng.integers(200, size=(2000, 2))
        is_far = cities[pairs[:, :1]] != cities[pairs[:, 1:]]
        vocabulary = build_vocabulary_with_users([None, None, *([LONDON, PARIS][city] for city in cities)])
        return vocabulary, build_inputs(np.hstack([3 + pairs, 1 + is_far]))

    vocabulary, inputs = generate_trips(1)
    network = SequenceNetwork(vocabulary, ["strnn"]).eval()
    network.load_weights(train_strnn(*generate_trips(0)).get_weights())
    assert measure_accuracy(network, inputs) > 0.95


def test_time_effect_generalizes_to_unseen_gaps():
    def build_sessions(gaps):
        return build_inputs([[1, 2, 3 + (gap > 10)] for gap in gaps], time_gaps=[[0, gap, 0] for gap in gaps])

    network = train_strnn(build_vocabulary_with_users(), build_sessions([3, 5, 17, 19]))
    assert measure_accuracy(network, build_sessions([4, 18])) == 1


@cache
def train_on_user_preferences():
    """After item 1, users 1 to 6 choose item 2, and users 7 to 9 each choose an item of their own."""
    users = np.arange(1, 10)[:, None]
    inputs = build_inputs(np.hstack([np.ones_like(users), np.maximum(2, users - 4)]), users)
    return train_strnn(build_vocabulary_with_users(user_count=9), inputs), inputs


def test_known_user_gets_their_own_preference():
    assert measure_accuracy(*train_on_user_preferences()) == 1


def test_unknown_user_gets_the_majority_preference():
    network, _ = train_on_user_preferences()
    assert measure_accuracy(network, build_inputs([[1, 2]])) == 1


def test_login_within_a_session_gives_the_query_of_a_known_user():
    inputs = build_inputs([[1, 2, 4]] * 3, users=[[2, 2, 2], [0, 0, 2], [0, 0, 0]])
    queries, states = encode_stepwise(create_perturbed_network("strnn"), inputs)
    torch.testing.assert_close(states[0], states[2])
    torch.testing.assert_close(queries[0, -1], queries[1, -1])
    assert not torch.allclose(queries[0, -1], queries[2, -1], atol=0.01)


def test_warm_start_keeps_weights_and_uses_new_coordinates():
    parent = create_perturbed_network("strnn")
    vocabulary = build_vocabulary_with_users([*COORDINATES[:2], PARIS, *COORDINATES[3:], SYDNEY], user_count=5)
    network, inputs = SequenceNetwork(vocabulary, ["strnn"]).eval(), build_inputs([[1, 2, 4]], users=3, time_gaps=5)
    network.load_weights(parent.get_weights())
    torch.testing.assert_close(encode_whole_sessions(network, inputs), encode_whole_sessions(parent, inputs))
    assert torch.equal(network.strnn.locations[[3, 6]], parent.strnn.locations[[2, 4]])

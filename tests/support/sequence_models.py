"""Untrained sequence networks, and inputs for them."""

import numpy as np
import torch

from nextpick.features.sequence import FIRST_CONTEXT_COLUMN, ITEM_COLUMN, TIME_GAP_COLUMN, USER_COLUMN
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.sequential.network import SequenceNetwork

LONDON, PARIS, SYDNEY = (51.5074, -0.1278), (48.8566, 2.3522), (-33.8688, 151.2093)
COORDINATES = [LONDON, PARIS, None, SYDNEY, (51.5075, -0.1278)]


def build_vocabulary_with_users(coordinates=COORDINATES, user_count=3):
    return Vocabulary(list(map(str, range(len(coordinates)))), [], [], True, list(range(user_count)), coordinates)


def build_inputs(items, users=0, time_gaps=0):
    inputs = np.zeros((*np.shape(items), FIRST_CONTEXT_COLUMN + 2), np.int64)
    inputs[..., ITEM_COLUMN], inputs[..., USER_COLUMN], inputs[..., TIME_GAP_COLUMN] = items, users, time_gaps
    return torch.from_numpy(inputs)


def create_perturbed_network(model_name, vocabulary=None):
    """Return an untrained network with no weight left at zero, so that every input has an effect."""
    torch.manual_seed(0)
    network = SequenceNetwork(vocabulary or build_vocabulary_with_users(), [model_name]).eval().requires_grad_(False)
    for weights in network.parameters():
        weights += 0.03 * torch.randn_like(weights)
    return network


def encode_whole_sessions(network, inputs):
    return network.encode_sequences(network.get_normalized_embeddings()[inputs[..., ITEM_COLUMN]], inputs)


def encode_stepwise(network, inputs):
    """Return the queries after each step, and the last state."""
    state, queries = torch.zeros(len(inputs), sum(network.state_dims)), []
    for step in inputs.unbind(1):
        query, state = network(network.get_normalized_embeddings()[step[:, ITEM_COLUMN]], step, state)
        queries.append(query)
    return torch.stack(queries, 1), state

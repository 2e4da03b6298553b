"""The spatial-temporal RNN (Liu et al. 2016), in which the time and distance between events select the matrices."""

from math import log

import numpy as np
import torch
from torch import Tensor, nn

from nextpick.features import sequence
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import EMBEDDING_DIM, HIDDEN_DIM, SequenceEncoder
from nextpick.models.hyperparameters import Count, Positive, Rate
from nextpick.models.layers import create_zero_embeddings, drop_indices
from nextpick.models.sequential.carnn import CaRnnConfig, ConditionalLinear, unroll_rnn

EARTH_RADIUS_KM = 6371.0


class StRnnConfig(CaRnnConfig, frozen=True):
    # beyond about this, each knot is `distance_ratio` times as far as the previous one
    min_distance_km: Positive = 0.05
    distance_ratio: Positive = 3
    distance_knot_count: Count = 13  # enough to reach the far side of the Earth
    time_bins_per_knot: Count = 2
    user_scale: Positive = 8  # a user occurs in few batches, so their embedding must learn faster than the matrices
    user_dropout: Rate = 0.2  # a new user has no embedding, so the model must learn to do without it


class StRnn(SequenceEncoder):
    """h = tanh(item·M[context, distance] + h·W[time gap]), and the correction is h·Q[context] plus a user embedding."""

    config = StRnnConfig()
    supports_cuda_graphs = True
    # The state ends with the last item's location. It holds nothing of the user, who may log in at any step.
    state_dim = HIDDEN_DIM + 3
    locations: Tensor

    def __init__(self, vocabulary: Vocabulary, config: StRnnConfig) -> None:
        super().__init__(vocabulary, config)
        time_knot_count = (sequence.TIME_GAP_BIN_COUNT - 1) // config.time_bins_per_knot + 1
        context_count = vocabulary.context_index_count
        self.input_layer = ConditionalLinear(nn.Linear(EMBEDDING_DIM, HIDDEN_DIM), context_count, config)
        self.distances = create_zero_embeddings(1 + config.distance_knot_count, config.rank + HIDDEN_DIM)
        self.transition = ConditionalLinear(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), 1 + time_knot_count, config)
        self.output_layer = ConditionalLinear(self.output, context_count, config)
        self.users = create_zero_embeddings(len(vocabulary.users) + 1, EMBEDDING_DIM)  # named in the model's spec
        self.register_buffer("locations", _project_to_sphere(vocabulary))

    def compute_states(self, events: Tensor, inputs: Tensor, state: Tensor) -> Tensor:
        config, (hidden, last_location) = self.config, state.split([HIDDEN_DIM, 3], -1)
        locations = nn.functional.embedding(inputs[..., sequence.ITEM_COLUMN], self.locations)
        previous = torch.cat([last_location.unsqueeze(1), locations], 1)[:, :-1]
        has_distance = locations.abs().sum(-1) * previous.abs().sum(-1) > 0
        distances = compute_distance_km(previous, locations)
        knots = (1 + distances / config.min_distance_km).log() / log(config.distance_ratio)
        context_deltas = self.input_layer.sum_deltas(inputs[..., sequence.FIRST_CONTEXT_COLUMN :])
        input_deltas = context_deltas + interpolate_deltas(self.distances, knots, has_distance)
        gaps = inputs[..., sequence.TIME_GAP_COLUMN]
        time_deltas = interpolate_deltas(self.transition.deltas, (gaps - 1) / config.time_bins_per_knot, gaps > 0)
        states = unroll_rnn(self.input_layer(events, input_deltas), self.transition, time_deltas, hidden)
        return torch.cat([states, locations], -1)

    def compute_correction(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        users = drop_indices(inputs[..., sequence.USER_COLUMN], self.config.user_dropout, self.training)
        deltas = self.output_layer.sum_deltas(inputs[..., sequence.FIRST_CONTEXT_COLUMN :])
        return self.output_layer(hidden, deltas) + self.config.user_scale * self.users(users)


def interpolate_deltas(knots: nn.Embedding, positions: Tensor, is_known: Tensor) -> Tensor:
    """Interpolate linearly between the rows of `knots`, where position 0 is row 1. Unknown positions give zero."""
    knot_positions = torch.arange(knots.num_embeddings - 1, device=positions.device)
    weights = (1 - (positions.unsqueeze(-1) - knot_positions).abs()).relu() * is_known.unsqueeze(-1)
    return weights @ knots.weight[1:]


def compute_distance_km(start: Tensor, end: Tensor) -> Tensor:
    """Return the great-circle distance of unit vectors [..., 3], by the chord: the cosine rounds short ones to 0."""
    sine = (end - start).square().sum(-1).sqrt() / 2
    # ONNX Runtime has no CUDA kernel for Asin. A quarter of the angle is small enough for two terms of its series.
    for _ in range(2):
        sine = sine / (2 + 2 * (1 - sine * sine).relu().sqrt()).sqrt()
    return 8 * EARTH_RADIUS_KM * sine * (1 + sine * sine / 6)


def _project_to_sphere(vocabulary: Vocabulary) -> Tensor:
    """Return unit vectors [items + 1, 3], with zeros for an item that has no coordinates."""
    points = np.zeros((len(vocabulary.items) + 1, 3), np.float32)
    coordinates = {item: pair for item, pair in enumerate(vocabulary.coordinates, 1) if pair}
    lat, lon = np.radians(list(coordinates.values())).reshape(-1, 2).T
    points[list(coordinates)] = np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], 1)
    return torch.from_numpy(points)

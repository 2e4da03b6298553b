from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch

from nextpick.config.model_specs import list_models
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import EMBEDDING_DIM, HIDDEN_DIM
from nextpick.models.sequential.network import SequenceNetwork
from tests.support.sequence_models import build_inputs, create_perturbed_network, encode_stepwise, encode_whole_sessions

STORED_FEEDS = Path(__file__).parents[3] / "fixtures" / "format_1" / "store" / "feeds"


@pytest.mark.parametrize("name", list_models("sequence"))
def test_stepwise_encoding_equals_whole_session_encoding_without_unknown_items(name):
    network, known_steps = create_perturbed_network(name), [0, 1, 3, 4, 5]
    inputs = build_inputs([[1, 5, 0, 2, 3, 4]], users=[0, 0, 0, 2, 2, 2], time_gaps=[0, 3, 4, 9, 22, 1])
    queries, _ = encode_stepwise(network, inputs)
    torch.testing.assert_close(queries[:, known_steps], encode_whole_sessions(network, inputs[:, known_steps]))


def test_lstm_cell_matches_torch():
    lstm, reference = create_perturbed_network("lstm").lstm, torch.nn.LSTM(EMBEDDING_DIM, HIDDEN_DIM, batch_first=True)
    gate_order = torch.arange(4 * HIDDEN_DIM).view(4, -1)[[0, 1, 3, 2]].flatten()
    weights = lstm.from_event.weight, lstm.from_state.weight, lstm.from_event.bias, torch.zeros(4 * HIDDEN_DIM)
    reference.load_state_dict(
        {key: value[gate_order] for key, value in zip(reference.state_dict(), weights, strict=True)}
    )
    events = torch.randn(2, 5, EMBEDDING_DIM)
    states = lstm.compute_states(events, None, torch.zeros(2, 2 * HIDDEN_DIM))
    torch.testing.assert_close(states[..., :HIDDEN_DIM], reference(events)[0])


@pytest.mark.parametrize("component", ["gru+carnn", "lstm+strnn"])
def test_stored_weights_round_trip_under_their_keys(component):
    [path] = STORED_FEEDS.glob(f"*/releases/*/{component}/weights.npz")
    vocabulary = msgspec.json.decode((path.parents[1] / "vocabulary.json").read_bytes(), type=Vocabulary)
    network, stored = SequenceNetwork(vocabulary, component.split("+")), dict(np.load(path))
    network.load_weights(stored)
    assert network.get_weights().keys() == stored.keys() - {"calibration"}
    for key in stored.keys() - {"table", "extra_bonuses", "calibration"}:
        np.testing.assert_allclose(network.get_weights()[key], stored[key], atol=1e-6)


def test_fused_lstm_cells_give_the_same_states():
    lstm, events, state = create_perturbed_network("lstm").lstm, torch.randn(2, 5, EMBEDDING_DIM), torch.randn(2, 128)
    torch.testing.assert_close(
        lstm.run_fused_cells(events, *state.chunk(2, 1)), lstm.compute_states(events, None, state)
    )


def test_fused_carnn_without_timestamps_equals_its_steps():
    network = create_perturbed_network("carnn", Vocabulary(list("abcde"), [], [], False))
    inputs = build_inputs([[1, 5, 2, 3, 4] * 8])
    torch.testing.assert_close(encode_stepwise(network, inputs)[0], encode_whole_sessions(network, inputs))

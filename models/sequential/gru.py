"""GRU4Rec's recurrence (Hidasi et al. 2016), with event types added to the input (Wu et al. 2016)."""

import torch
from torch import Tensor, nn

from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import EMBEDDING_DIM, HIDDEN_DIM, SequenceEncoder
from nextpick.models.hyperparameters import ModelConfig
from nextpick.models.layers import run_fused_rnn


class Gru(SequenceEncoder):
    """It has linear layers instead of an `nn.GRU`, so that its weights keep their names in the ONNX graph."""

    supports_cuda_graphs = True

    def __init__(self, vocabulary: Vocabulary, config: ModelConfig) -> None:
        super().__init__(vocabulary, config)
        self.from_event = nn.Linear(EMBEDDING_DIM, 3 * HIDDEN_DIM, bias=False)
        self.from_state = nn.Linear(HIDDEN_DIM, 3 * HIDDEN_DIM)

    def compute_states(self, events: Tensor, inputs: Tensor, state: Tensor) -> Tensor:
        if events.shape[1] > 1:
            weights = self.from_event.weight, self.from_state.weight
            return run_fused_rnn(torch.gru, events, state, *weights, self.from_state.bias)
        event_gates, event_term = self.from_event(events.squeeze(1)).split([2 * HIDDEN_DIM, HIDDEN_DIM], -1)
        state_gates, state_term = self.from_state(state).split([2 * HIDDEN_DIM, HIDDEN_DIM], -1)
        reset_gate, update_gate = (event_gates + state_gates).sigmoid().split([HIDDEN_DIM] * 2, -1)
        candidate = (event_term + reset_gate * state_term).tanh()
        return (candidate + update_gate * (state - candidate)).unsqueeze(1)

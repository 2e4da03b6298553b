"""The long short-term memory (Hochreiter and Schmidhuber 1997), as an alternative to gru's cell."""

import torch
from torch import Tensor, nn

from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import EMBEDDING_DIM, HIDDEN_DIM, SequenceEncoder
from nextpick.models.hyperparameters import ModelConfig
from nextpick.models.layers import unbind_steps


class Lstm(SequenceEncoder):
    """It is written with linear layers instead of `nn.LSTM`, for the same reason as `Gru`."""

    state_dim = 2 * HIDDEN_DIM  # the hidden state, and then the cell state
    supports_cuda_graphs = True

    def __init__(self, vocabulary: Vocabulary, config: ModelConfig) -> None:
        super().__init__(vocabulary, config)
        self.from_event = nn.Linear(EMBEDDING_DIM, 4 * HIDDEN_DIM)
        self.from_state = nn.Linear(HIDDEN_DIM, 4 * HIDDEN_DIM, bias=False)

    def compute_states(self, events: Tensor, inputs: Tensor, state: Tensor) -> Tensor:
        hidden, cell = state.split([HIDDEN_DIM] * 2, -1)
        if events.is_cuda:
            return self.run_fused_cells(events, hidden, cell)
        states = []
        for projected in unbind_steps(self.from_event(events)):
            gates, candidate = (projected + self.from_state(hidden)).split([3 * HIDDEN_DIM, HIDDEN_DIM], -1)
            input_gate, forget_gate, output_gate = gates.sigmoid().split([HIDDEN_DIM] * 3, -1)
            cell = forget_gate * cell + input_gate * candidate.tanh()
            hidden = output_gate * cell.tanh()
            states.append(torch.cat([hidden, cell], -1))
        return torch.stack(states, 1)

    def run_fused_cells(self, events: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
        """Compute the states with one fused kernel for each step. cuDNN's LSTM returns only the last cell state."""
        parameters = self.from_event.weight, self.from_state.weight, self.from_event.bias
        # torch has the output gate last.
        input_weights, state_weights, bias = (
            torch.cat([gates[: 2 * HIDDEN_DIM], gates[3 * HIDDEN_DIM :], gates[2 * HIDDEN_DIM : 3 * HIDDEN_DIM]])
            for gates in parameters
        )
        no_bias, states = torch.zeros_like(bias), []
        for event in unbind_steps(events):
            hidden, cell = torch.lstm_cell(event, (hidden, cell), input_weights, state_weights, bias, no_bias)
            states.append(torch.cat([hidden, cell], -1))
        return torch.stack(states, 1)

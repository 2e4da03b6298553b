"""The context-aware RNN (Liu et al. 2016), in which the context and the time gap select the matrices."""

from itertools import zip_longest

import torch
from torch import Tensor, nn

from nextpick.features.sequence import FIRST_CONTEXT_COLUMN, TIME_GAP_BIN_COUNT, TIME_GAP_COLUMN
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import EMBEDDING_DIM, HIDDEN_DIM, SequenceEncoder
from nextpick.models.hyperparameters import Dimension, ModelConfig, Positive, Range, Rate, SearchSpace
from nextpick.models.layers import create_zero_embeddings, drop_indices, run_fused_rnn, unbind_steps


class CaRnnConfig(ModelConfig, frozen=True):
    rank: Dimension = 16
    # each condition occurs in few batches, so its delta must learn faster than the shared layer
    delta_scale: Positive = 4
    context_dropout: Rate = 0.1  # live events often lack a field, so the model must learn to do without it

    search_space = SearchSpace(rank=[4, 8, 16, 32], context_dropout=Range(0, 0.4))


class ConditionalLinear(nn.Module):
    """A shared linear layer plus a low-rank delta and a bias for each condition, so that rare ones cannot overfit."""

    def __init__(self, shared: nn.Linear, condition_count: int, config: CaRnnConfig) -> None:
        super().__init__()
        self.shared, self.config = shared, config
        self.down = nn.Linear(shared.in_features, config.rank, bias=False)
        self.up = nn.Linear(config.rank, shared.out_features, bias=False)
        self.deltas = create_zero_embeddings(condition_count, config.rank + shared.out_features)

    def sum_deltas(self, conditions: Tensor) -> Tensor:
        """Return the `delta` argument of `forward` for the condition indices [..., fields]."""
        conditions = drop_indices(conditions, self.config.context_dropout, self.training)
        deltas = self.config.delta_scale * self.deltas.weight
        first, *others = (nn.functional.embedding(field, deltas, 0) for field in conditions.unbind(-1))
        return sum(others, first)

    def forward(self, values: Tensor, delta: Tensor | None) -> Tensor:
        if delta is None:
            return self.shared(values)
        scale, bias = delta.split([self.config.rank, self.shared.out_features], -1)
        return self.shared(values) + self.up(self.down(values) * scale) + bias


def unroll_rnn(projected: Tensor, transition: ConditionalLinear, deltas: Tensor | None, hidden: Tensor) -> Tensor:
    """Compute h = tanh(x + h·W) for each x of `projected` [batch, steps, HIDDEN_DIM], with that step's delta to W."""
    if deltas is None and projected.shape[1] > 1:
        identity, shared = torch.eye(HIDDEN_DIM, device=projected.device), transition.shared
        return run_fused_rnn(torch.rnn_tanh, projected, hidden, identity, shared.weight, shared.bias)
    states = []
    for step_input, delta in zip_longest(unbind_steps(projected), () if deltas is None else unbind_steps(deltas)):
        hidden = torch.tanh(step_input + transition(hidden, delta))
        states.append(hidden)
    return torch.stack(states, 1)


class CaRnn(SequenceEncoder):
    """h = tanh(item·M[context] + h·W[time gap]), and the query correction is h·Q[context]."""

    config = CaRnnConfig()
    supports_cuda_graphs = True

    def __init__(self, vocabulary: Vocabulary, config: CaRnnConfig) -> None:
        super().__init__(vocabulary, config)
        # Without timestamps or context every condition index is 0, whose delta is zero, so the lookups are skipped.
        self.has_timestamps = vocabulary.has_timestamps
        self.has_context = vocabulary.has_timestamps or bool(vocabulary.context)
        context_count = vocabulary.context_index_count
        self.input_layer = ConditionalLinear(nn.Linear(EMBEDDING_DIM, HIDDEN_DIM), context_count, config)
        self.transition = ConditionalLinear(nn.Linear(HIDDEN_DIM, HIDDEN_DIM), TIME_GAP_BIN_COUNT, config)
        self.output_layer = ConditionalLinear(self.output, context_count, config)

    def compute_states(self, events: Tensor, inputs: Tensor, state: Tensor) -> Tensor:
        projected = self._apply_in_context(self.input_layer, events, inputs)
        time_gaps = inputs[..., TIME_GAP_COLUMN : TIME_GAP_COLUMN + 1]
        deltas = self.transition.sum_deltas(time_gaps) if self.has_timestamps else None
        return unroll_rnn(projected, self.transition, deltas, state)

    def compute_correction(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        return self._apply_in_context(self.output_layer, hidden, inputs)

    def _apply_in_context(self, layer: ConditionalLinear, values: Tensor, inputs: Tensor) -> Tensor:
        return layer(values, layer.sum_deltas(inputs[..., FIRST_CONTEXT_COLUMN:]) if self.has_context else None)

"""A feed's sequence encoders over one item embedding table. They sum to one query, so one retrieval serves them all."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nextpick.config.model_names import get_safe_name
from nextpick.features.sequence import EVENT_TYPE_COLUMN, ITEM_COLUMN, REPEAT_DISTANCE_COLUMN
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import BIAS_COLUMN, EMBEDDING_DIM, HIDDEN_DIM, SequenceEncoder, create_model
from nextpick.models.hyperparameters import Count, ModelConfig, Positive, Range, Rate, SearchSpace
from nextpick.models.layers import apply_dropout, create_zero_embeddings, create_zero_linear, l2_normalize
from nextpick.utils.arrays import Floats

# A query ends with a score bias for each of the session's items, newest first. The last applies to all older items.
REPEAT_BIAS_COUNT = 10

# The keys of weights.npz are attribute paths, except that these attributes are stored under other names.
ITEM_EMBEDDINGS_KEY = "table"
STORED_NAMES = {
    "item_embeddings": ITEM_EMBEDDINGS_KEY,
    "repeat_distances": "returns",
    "decay_gate": "fade",
    "repeat_layer": "repeats",
    "repeat_offsets": "extra_bonuses",
    "input_layer": "entry",
    "output_layer": "exit",
    "deltas": "changes",
    "locations": "places",
}


class NetworkConfig(ModelConfig, frozen=True):
    init_std: Positive = 0.03
    input_scale: Positive = EMBEDDING_DIM**0.5 / 2  # item embeddings have unit norm, which is too small to move a gate
    max_repeat_distance: Count = 4  # in steps; longer distances share its embedding
    repeat_distance_scale: Positive = 4
    repeat_bias_scale: Positive = 0.075  # about one logit
    correction_scale: Positive = 0.2
    input_dropout: Rate = 0.33
    hidden_dropout: Rate = 0.1

    search_space = SearchSpace(
        input_dropout=Range(0, 0.6), hidden_dropout=Range(0, 0.5), correction_scale=Range(0.05, 0.8, log=True)
    )


class SequenceNetwork(nn.Module):
    """The query starts as a decaying sum of the session's item embeddings, which already ranks well.

    From the encoders' states the network learns the decay, a correction, and how likely each item is to be repeated.
    """

    config = NetworkConfig()
    item_embeddings: Tensor
    direction_mask: Tensor
    repeat_offsets: Tensor

    def __init__(
        self,
        vocabulary: Vocabulary,
        model_names: Sequence[str],
        config: NetworkConfig | None = None,
        encoder_overrides: Mapping[str, Mapping[str, Any]] = {},
    ) -> None:
        """`encoder_overrides` holds, by model name, the fields of its config that differ from the defaults."""
        super().__init__()
        self.config = config or self.config
        self.vocabulary, self.model_names = vocabulary, list(model_names)
        self.encoders: list[SequenceEncoder] = [
            create_model(name, vocabulary, **encoder_overrides.get(name, {})) for name in model_names
        ]
        for name, encoder in zip(model_names, self.encoders, strict=True):
            self.add_module(get_safe_name(name), encoder)
        self.state_dims = [*(encoder.state_dim for encoder in self.encoders), EMBEDDING_DIM]
        self.event_types = create_zero_embeddings(len(vocabulary.event_types) + 1, EMBEDDING_DIM)
        self.repeat_distances = create_zero_embeddings(self.config.max_repeat_distance + 1, EMBEDDING_DIM)
        self.decay_gate = nn.Linear(len(model_names) * HIDDEN_DIM, 1)
        self.repeat_layer = create_zero_linear(len(model_names) * HIDDEN_DIM, REPEAT_BIAS_COUNT)
        # The table is a buffer, because training updates only the rows that a batch touches. Row 0 is an unknown item.
        embeddings = torch.randn(len(vocabulary.items) + 1, EMBEDDING_DIM) * self.config.init_std
        embeddings[0] = embeddings[:, BIAS_COLUMN] = 0
        self.register_buffer("item_embeddings", embeddings)
        self.register_buffer("direction_mask", (torch.arange(EMBEDDING_DIM) != BIAS_COLUMN).float(), persistent=False)
        self.register_buffer("repeat_offsets", torch.zeros(REPEAT_BIAS_COUNT))  # set by calibration

    def get_normalized_embeddings(self) -> Tensor:
        """Return the item embeddings as they are served: a direction of unit norm, and the bias."""
        embeddings = self.item_embeddings / self.get_embedding_norms().clamp(min=1e-12)
        embeddings[:, BIAS_COLUMN] = self.item_embeddings[:, BIAS_COLUMN]
        return embeddings

    def get_embedding_norms(self) -> Tensor:
        return torch.linalg.vector_norm(self.item_embeddings[:, :BIAS_COLUMN], dim=1, keepdim=True)

    def encode_sequences(self, embeddings: Tensor, inputs: Tensor, dropout_scale: float = 1) -> Tensor:
        """Encode whole sessions, each from a zero state, as queries [batch, steps, EMBEDDING_DIM + REPEAT_BIAS_COUNT].

        `embeddings` [batch, steps, EMBEDDING_DIM] are the normalized embeddings of the items in `inputs`.
        `dropout_scale` multiplies the dropout rates, which apply in training only.
        """
        input_dropout = dropout_scale * self.config.input_dropout
        embeddings = apply_dropout(embeddings * self.direction_mask, input_dropout, self.training)
        initial_states = [embeddings.new_zeros(len(embeddings), dim) for dim in self.state_dims]
        return self._compute_queries(self._advance_states(embeddings, inputs, initial_states), inputs, dropout_scale)

    def forward(self, embeddings: Tensor, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Apply one event to each session, and return the queries and the next state. An unknown item is skipped."""
        previous, is_known = state.split(self.state_dims, -1), inputs[:, ITEM_COLUMN, None] > 0
        advanced = self._advance_states((embeddings * self.direction_mask).unsqueeze(1), inputs.unsqueeze(1), previous)
        states = [torch.where(is_known, new.squeeze(1), old) for new, old in zip(advanced, previous, strict=True)]
        return self._compute_queries(states, inputs), torch.cat(states, -1)

    def get_weights(self) -> dict[str, Floats]:
        """Return the parameters and buffers under their keys in weights.npz."""
        return {_get_stored_key(path): value.cpu().numpy() for path, value in self.state_dict().items()}

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Floats]) -> None:
        """Warm-start from an earlier `get_weights`. Rows of new items, users and contexts keep their initial values."""
        for path, value in ("item_embeddings", self.item_embeddings), *self.named_parameters():
            stored = weights[_get_stored_key(path)]
            value[: len(stored)] = torch.from_numpy(stored)
        self.reset_calibration()

    def reset_calibration(self) -> None:
        self.item_embeddings[:, BIAS_COLUMN] = self.repeat_offsets[:] = 0

    def _advance_states(self, embeddings: Tensor, inputs: Tensor, previous: Sequence[Tensor]) -> list[Tensor]:
        """Return each encoder's states, and then the decaying sums, after each step of `embeddings`."""
        config, max_distance = self.config, self.config.max_repeat_distance
        # One lookup serves the event type and the repeat distance: the joint table is a constant of the exported graph.
        pairs = inputs[..., EVENT_TYPE_COLUMN] * (max_distance + 1)
        pairs = pairs + inputs[..., REPEAT_DISTANCE_COLUMN].clamp(max=max_distance)
        table = _get_rows(self.event_types)[:, None] + config.repeat_distance_scale * _get_rows(self.repeat_distances)
        events = embeddings * config.input_scale + nn.functional.embedding(pairs, table.flatten(0, 1))
        states = [encoder.compute_states(events, inputs, previous[n]) for n, encoder in enumerate(self.encoders)]
        decay_logits = self.decay_gate(torch.cat([state[..., :HIDDEN_DIM] for state in states], -1))
        return [*states, compute_decaying_sums(embeddings, decay_logits, previous[-1])]

    def _compute_queries(self, states: list[Tensor], inputs: Tensor, dropout_scale: float = 1) -> Tensor:
        config, mask, hidden_dropout = self.config, self.direction_mask, dropout_scale * self.config.hidden_dropout
        hidden = [apply_dropout(state[..., :HIDDEN_DIM], hidden_dropout, self.training) for state in states[:-1]]
        first, *others = (each.compute_correction(h, inputs) for each, h in zip(self.encoders, hidden, strict=True))
        direction = l2_normalize(states[-1]) + sum(others, first).float() * (config.correction_scale * mask)
        repeat_biases = config.repeat_bias_scale * self.repeat_layer(torch.cat(hidden, -1)).float()
        return torch.cat([l2_normalize(direction) + (1 - mask), repeat_biases + self.repeat_offsets], -1)


def compute_decaying_sums(values: Tensor, decay_logits: Tensor, initial: Tensor) -> Tensor:
    """Return sum = sigmoid(decay logit) · sum + value after each step of `values` [batch, steps, dim]."""
    if values.shape[1] == 1:  # as in the exported graph
        return decay_logits.sigmoid() * initial.unsqueeze(1) + values
    # A value's weight is the product of the later decays, so one matrix product replaces a loop over the steps.
    log_products = nn.functional.logsigmoid(decay_logits).cumsum(1)
    weights = (log_products - log_products.mT).tril().exp().tril()
    return torch.baddbmm(log_products.exp() * initial.unsqueeze(1), weights, values)


def score_all_items(queries: Tensor, item_embeddings: Tensor, recent_items: Tensor) -> Tensor:
    """Return scores [cases, items]. `recent_items` [cases, any] are each session's items, newest first."""
    scores = queries[:, :EMBEDDING_DIM] @ item_embeddings.T
    return scores.scatter_add_(1, recent_items, get_repeat_biases(queries, recent_items.shape[1]))


def get_repeat_biases(queries: Tensor, count: int) -> Tensor:
    """Return the biases [..., count] of a session's last `count` items, newest first."""
    recencies = torch.arange(count, device=queries.device).clamp(max=REPEAT_BIAS_COUNT - 1)
    return queries[..., EMBEDDING_DIM:].index_select(-1, recencies)


def _get_rows(table: nn.Embedding) -> Tensor:
    """Unlike `table.weight`, the result passes no gradient to the padding row."""
    return table(torch.arange(table.num_embeddings, device=table.weight.device))


def _get_stored_key(attribute_path: str) -> str:
    return ".".join(STORED_NAMES.get(name, name) for name in attribute_path.split("."))

"""The interface of a sequence model that reads a whole session at once, and so needs no recurrent state."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from nextpick.config.model_specs import Family
from nextpick.errors import ModelContractError
from nextpick.features.sequence import (
    EVENT_TYPE_COLUMN,
    FIRST_CONTEXT_COLUMN,
    ITEM_COLUMN,
    TIME_GAP_COLUMN,
    get_input_width,
)
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.base import Model, check_shape
from nextpick.models.hyperparameters import Count, LearningRate, ModelConfig, NonNegative, Range, SearchSpace
from nextpick.sessions.session import MAX_SESSION_EVENTS


class SessionBatch(NamedTuple):
    """Indices of each session's events, oldest first, in at most MAX_SESSION_EVENTS steps. Index 0 is unknown.

    The steps after a session's end hold arbitrary indices, which cannot affect a causal model.
    """

    items: Tensor  # [batch, steps]; up to len(vocabulary.items)
    event_types: Tensor  # [batch, steps]; up to len(vocabulary.event_types)
    time_gaps: Tensor  # [batch, steps]; the time since the previous event, as a bin below TIME_GAP_BIN_COUNT
    contexts: Tensor  # [batch, steps, fields]; hour, weekday and context fields, below vocabulary.context_index_count

    @classmethod
    def from_inputs(cls, inputs: Tensor) -> Self:
        """`inputs` [batch, steps, columns] are rows of `encode_interactions`."""
        columns = (inputs[..., column] for column in (ITEM_COLUMN, EVENT_TYPE_COLUMN, TIME_GAP_COLUMN))
        items, event_types, time_gaps = columns
        return cls(items, event_types, time_gaps, inputs[..., FIRST_CONTEXT_COLUMN:])


class SessionConfig(ModelConfig, frozen=True):
    learning_rate: LearningRate = 0.003
    batch_size: Count = 512  # in cases; a small dataset gets smaller batches
    negative_count: Count = 1024
    max_epochs: Count = 30
    patience: Count = 2  # consecutive epochs without a validation gain that end training
    fine_tuning_lr_scale: NonNegative = 0.3

    search_space = SearchSpace(learning_rate=Range(0.0003, 0.02, log=True))


class SessionModel(Model):
    """Encodes each prefix of a session as a query. A `SessionTrainer` fits it, and serving reruns it at each event."""

    family: ClassVar[Family] = "session"
    config = SessionConfig()

    def __init__(self, vocabulary: Vocabulary, config: SessionConfig) -> None:
        super().__init__(config)

    @abstractmethod
    def encode_sessions(self, sessions: SessionBatch) -> Tensor:
        """Return queries [batch, steps, dim]. The query at a step must not depend on any later step.

        It is exported to ONNX with the batch and step dimensions dynamic.
        """

    @abstractmethod
    def get_item_embeddings(self) -> Tensor:
        """Return [len(vocabulary.items) + 1, dim], whose dot products with a query are the logits of the next item."""


@torch.no_grad()
def check_session_model(model: SessionModel, vocabulary: Vocabulary) -> None:
    """Raise `ModelContractError` if `model`, on the CPU, returns wrong shapes or reads later steps."""
    item_count, embeddings = len(vocabulary.items), model.eval().get_item_embeddings()
    check_shape(model, "get_item_embeddings", embeddings, {"items + 1": item_count + 1, "dim": None})
    inputs = torch.zeros(3, MAX_SESSION_EVENTS, get_input_width(vocabulary), dtype=torch.int64)
    inputs[..., ITEM_COLUMN] = 1 + torch.arange(3 * MAX_SESSION_EVENTS).view(3, -1) % item_count
    queries = model.encode_sessions(SessionBatch.from_inputs(inputs))
    expected_shape = {"batch": 3, "steps": MAX_SESSION_EVENTS, "dim": embeddings.shape[1]}
    check_shape(model, "encode_sessions", queries, expected_shape)
    prefix_queries = model.encode_sessions(SessionBatch.from_inputs(inputs[:1, :2]))
    if (prefix_queries - queries[:1, :2]).abs().max() > 1e-3 * queries.abs().max():
        raise ModelContractError(
            f"{type(model).__name__}.encode_sessions gives a query that depends on later steps or on other sessions "
            "of the batch, so training would leak the target. Use a causal mask, and count positions from the start."
        )

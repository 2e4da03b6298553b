"""The model interface. A model subclasses `SequenceEncoder`, `SessionModel` or `HistoryModel`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from math import ceil
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch
from torch import Tensor, nn

from nextpick.config.model_specs import Family, Requirement, get_model_spec
from nextpick.data.interactions import Interactions
from nextpick.errors import ModelContractError
from nextpick.features.user_history import UserHistoryBatch
from nextpick.features.vocabulary import Vocabulary
from nextpick.models.common import validation
from nextpick.models.early_stopping import train_with_early_stopping
from nextpick.models.hyperparameters import Count, ModelConfig, NonNegative
from nextpick.models.layers import create_zero_linear, require_finite
from nextpick.utils.progress import ProgressCallback

# All sequence models share these dimensions, so that the encoders of a feed can share one item embedding table.
EMBEDDING_DIM, HIDDEN_DIM = 128, 64
BIAS_COLUMN = EMBEDDING_DIM - 1  # holds an item's bias; the other columns of its embedding have unit norm


class Model(nn.Module, ABC):
    """The class attribute `config` holds the default hyperparameters, and the instance attribute those in use."""

    config = ModelConfig()
    # A plug-in declares these fields of its `ModelSpec` here.
    required_data: ClassVar[tuple[Requirement, ...]] = ()
    metadata_inputs: ClassVar[tuple[str, ...]] = ()
    user_table_name: ClassVar[str | None] = None  # `ModelSpec.user_embeddings`

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    @property
    def device(self) -> torch.device:
        return next(chain(self.parameters(), self.buffers())).device


def check_shape(model: Model, method_name: str, result: object, expected: Mapping[str, int | None]) -> None:
    """Raise `ModelContractError` unless `result` is a float32 tensor of the `expected` sizes. None allows any size."""
    if isinstance(result, Tensor):
        sizes = zip(result.shape, expected.values(), strict=False)
        has_shape = result.ndim == len(expected) and all(size == (limit or size) for size, limit in sizes)
        if has_shape and result.dtype == torch.float32:
            return
    actual = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
    dimensions = ", ".join(f"{name} = {size}" if size else name for name, size in expected.items())
    raise ModelContractError(
        f"{type(model).__name__}.{method_name} returned {actual}; expected torch.float32 [{dimensions}]."
    )


def create_model(name: str, data: Interactions | Vocabulary, /, **config_overrides: Any) -> Any:
    """Construct the untrained model `name`. `data` is a `Vocabulary` for a sequence model, or else `Interactions`."""
    model_class = get_model_spec(name).load_class()
    return model_class(data, msgspec.structs.replace(model_class.config, **config_overrides))


class SequenceEncoder(Model):
    """A recurrence over a session's events. It runs inside a `SequenceNetwork`, which a `SequenceTrainer` fits.

    `inputs` are the rows of `encode_interactions`, and have the leading dimensions of the other argument.
    """

    family: ClassVar[Family] = "sequence"
    state_dim = HIDDEN_DIM  # only `compute_states` reads the columns after the first HIDDEN_DIM
    # Whether training may be captured as a CUDA graph: no method reads a tensor's values or copies one from the host.
    supports_cuda_graphs: ClassVar[bool] = False

    def __init__(self, vocabulary: Vocabulary, config: ModelConfig) -> None:
        super().__init__(config)
        self.output = create_zero_linear(HIDDEN_DIM, EMBEDDING_DIM)

    @abstractmethod
    def compute_states(self, events: Tensor, inputs: Tensor, state: Tensor) -> Tensor:
        """Advance `state` by `events` [batch, steps, EMBEDDING_DIM], and return [batch, steps, state_dim]."""

    def compute_correction(self, hidden: Tensor, inputs: Tensor) -> Tensor:
        """Map `hidden` [..., HIDDEN_DIM] to this encoder's additive term of the query, [..., EMBEDDING_DIM]."""
        return self.output(hidden)


class HistoryConfig(ModelConfig, frozen=True):
    default_epochs: Count = 15  # used when there is too little data to validate on
    patience: Count = 3  # consecutive epochs without a validation gain that end training
    max_epochs_ratio: Count = 2  # times `default_epochs`
    fine_tuning_ratio: NonNegative = 0.2  # times `default_epochs`


class HistoryModel(Model):
    """Encodes a user's history as a query, so that a new user or a new interaction needs no retraining.

    `encode_queries` and `score_candidates` are exported to ONNX with every input dimension dynamic. Each tensor that
    they read becomes part of the release, so they must not read a per-user table that they can do without.
    """

    family: ClassVar[Family] = "history"
    config = HistoryConfig()
    # If false, the model ranks, and it is trained on and queried with positive interactions only.
    predicts_ratings: ClassVar[bool] = False
    # If true, `score_candidates` is the real score, and the item embeddings only retrieve candidates for it.
    uses_rescoring: ClassVar[bool] = False

    def __init__(self, data: Interactions, config: HistoryConfig) -> None:
        """Allocate the weights from the shape, value range and metadata of `data`, but not from its entries."""
        super().__init__(config)

    @abstractmethod
    def train_epochs(self, data: Interactions, rng: np.random.Generator) -> Iterator[None]:
        """Train on `data`, and yield whenever the model is ready to be evaluated. A later call resumes training.

        All learned state must be in parameters and buffers of a fixed shape, because `fit` restores the best epoch's.
        """

    @abstractmethod
    def encode_queries(self, histories: UserHistoryBatch[Tensor]) -> Tensor:
        """Return queries [batch, dim], which must be finite even for an empty history."""

    @abstractmethod
    def get_item_embeddings(self) -> Tensor | None:
        """Return [items, dim], whose dot products with a query are the scores, or None if a query is all the scores."""

    def score_candidates(self, queries: Tensor, candidates: Tensor) -> Tensor:
        """Return the scores [batch, candidates] of the item indices `candidates`."""
        if (embeddings := self.get_item_embeddings()) is None:
            return queries.gather(1, candidates)
        return (embeddings[candidates] @ queries[..., None])[..., 0]

    def fit(self, data: Interactions, seed: int, on_progress: ProgressCallback) -> dict[str, float]:
        """Train a new model with early stopping, and return the best epoch's metrics, if `data` allows validation."""
        rng, config = np.random.default_rng(seed), self.config
        train_set, validation_set = validation.split_entries(data, rng)
        if len(validation_set) < validation.MIN_VALIDATION_ENTRIES:
            list(self._run_epochs(data, rng, config.default_epochs, on_progress))
            return {}
        sign = -1 if self.predicts_ratings else 1
        best_score = train_with_early_stopping(
            self,
            self._run_epochs(train_set, rng, config.max_epochs_ratio * config.default_epochs, on_progress),
            lambda: sign * validation.evaluate_model(self, train_set, validation_set),
            config.patience,
            validation.MIN_RMSE_GAIN if self.predicts_ratings else validation.MIN_NDCG_GAIN,
        )
        if self.predicts_ratings:
            return validation.summarize_rating_error("validation", -best_score, train_set, validation_set)
        return {"validation_ndcg": best_score}

    def fine_tune(self, data: Interactions, seed: int, on_progress: ProgressCallback) -> None:
        """Train a fitted model briefly on all entries of `data`, including those that `fit` validated on."""
        epoch_count = ceil(self.config.fine_tuning_ratio * self.config.default_epochs)
        list(self._run_epochs(data, np.random.default_rng([seed, 1]), epoch_count, on_progress))

    def _run_epochs(
        self, data: Interactions, rng: np.random.Generator, max_epochs: int, on_progress: ProgressCallback
    ) -> Iterator[None]:
        """Yield after each epoch, with the model in evaluation mode."""
        self.train()
        for epoch, _ in enumerate(islice(self.train_epochs(data, rng), max_epochs), 1):
            require_finite(*self.state_dict().values())
            on_progress(f"epoch {epoch}", epoch / max_epochs)
            self.eval()
            yield
            self.train()
        self.eval()


@torch.no_grad()
def check_history_model(model: HistoryModel, data: Interactions) -> None:
    """Raise `ModelContractError` if `model`, which need not be trained, returns wrong shapes for users of `data`."""
    users, query_dim = data.users[:3], data.shape[1]
    if (embeddings := model.eval().get_item_embeddings()) is not None:
        check_shape(model, "get_item_embeddings", embeddings, {"items + 1": data.shape[1], "dim": None})
        query_dim = embeddings.shape[1]
    queries = model.encode_queries(validation.get_histories(data, users, model.device))
    # A model that rescores may append columns that only `score_candidates` reads.
    check_shape(
        model, "encode_queries", queries, {"batch": len(users), "dim": None if model.uses_rescoring else query_dim}
    )

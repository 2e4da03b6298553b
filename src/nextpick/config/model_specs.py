"""The model registry. It describes each model without importing it, because the worker must not import torch."""

from collections.abc import Iterable
from enum import StrEnum
from functools import cache
from pkgutil import resolve_name
from typing import Any, Literal

import msgspec

from nextpick.config.plugins import get_class_path, import_model_class
from nextpick.errors import UsageError

Family = Literal["sequence", "session", "history"]


class Requirement(StrEnum):
    """Data without which a model is not trained. Each value completes the message "MODEL needs ..."."""

    TIME_OR_LOCATION = "timestamps, or items with lat and lon"
    RATINGS = "ratings or several event types"
    ITEM_TEXT = "item text"
    ITEM_CONTENT = "item text, tags, categories or vectors"
    SIDE_FEATURES = "user attributes, or item text, tags, categories or vectors"
    FRIENDS = "friends"


class ModelSpec(msgspec.Struct, frozen=True):
    family: Family  # "sequence" for a `SequenceEncoder`, "session" for a `SessionModel`, or "history"
    class_path: str  # "module:Class"; a leading dot stands for `nextpick.models`
    required_data: tuple[Requirement, ...] = ()
    # The `UserHistoryBatch` fields from which the model can recommend to a user who has no history.
    metadata_inputs: tuple[str, ...] = ()
    # The name under which releases store the model's table with one row for each user. Erasure clears its rows.
    user_embeddings: str | None = None

    @property
    def is_sequential(self) -> bool:
        return self.family != "history"

    @property
    def is_recurrent(self) -> bool:
        return self.family == "sequence"

    @property
    def reads_users(self) -> bool:
        return not self.is_sequential or self.user_embeddings is not None

    @property
    def reads_content(self) -> bool:
        """Whether the model reads item metadata, and so can rank an item that has no interactions."""
        content_requirements = {Requirement.ITEM_TEXT, Requirement.ITEM_CONTENT, Requirement.SIDE_FEATURES}
        return not content_requirements.isdisjoint(self.required_data)

    def load_class(self) -> type[Any]:
        return resolve_name(f"nextpick.models{self.class_path}" if self.class_path[0] == "." else self.class_path)


MODEL_SPECS = {
    "gru": ModelSpec("sequence", ".sequential.gru:Gru"),
    "carnn": ModelSpec("sequence", ".sequential.carnn:CaRnn"),
    "lstm": ModelSpec("sequence", ".sequential.lstm:Lstm"),
    "strnn": ModelSpec(
        "sequence", ".sequential.strnn:StRnn", (Requirement.TIME_OR_LOCATION,), (), "strnn.users.weight"
    ),
    "popular": ModelSpec("history", ".collaborative.popular:Popular"),
    "itemknn": ModelSpec("history", ".collaborative.itemknn:ItemKnn"),
    "itemsim": ModelSpec("history", ".collaborative.itemsim:ItemSim"),
    "itemprob": ModelSpec("history", ".collaborative.itemprob:ItemProb"),
    "als": ModelSpec("history", ".collaborative.als:Als"),
    "cdae": ModelSpec("history", ".collaborative.cdae:Cdae"),
    "neumf": ModelSpec("history", ".collaborative.neumf:NeuMf"),
    "irgan": ModelSpec("history", ".collaborative.irgan:Irgan"),
    "autorec": ModelSpec("history", ".collaborative.autorec:ItemAutoRec", (Requirement.RATINGS,)),
    "autorec-user": ModelSpec("history", ".collaborative.autorec:UserAutoRec", (Requirement.RATINGS,)),
    "acf": ModelSpec("history", ".collaborative.acf:Acf", (Requirement.RATINGS,)),
    "rbm": ModelSpec("history", ".collaborative.rbm:Rbm", (Requirement.RATINGS,)),
    "rbm-conditional": ModelSpec("history", ".collaborative.rbm:ConditionalRbm", (Requirement.RATINGS,)),
    "content": ModelSpec("history", ".hybrid.content:Content", (Requirement.ITEM_CONTENT,)),
    "ctr": ModelSpec("history", ".hybrid.ctr:Ctr", (Requirement.ITEM_TEXT,)),
    "cdl": ModelSpec("history", ".hybrid.cdl:Cdl", (Requirement.ITEM_TEXT,)),
    "convmf": ModelSpec("history", ".hybrid.convmf:ConvMf", (Requirement.RATINGS, Requirement.ITEM_TEXT)),
    "asdae": ModelSpec("history", ".hybrid.asdae:Asdae", (Requirement.SIDE_FEATURES,), ("attributes",)),
    "social": ModelSpec("history", ".hybrid.social:Social", (Requirement.FRIENDS,), ("friends",), "model.tastes"),
}


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of a built-in model or of a plug-in. It imports a plug-in, so serving must not call it."""
    return MODEL_SPECS.get(name) or _load_plugin_spec(name)


@cache
def _load_plugin_spec(name: str) -> ModelSpec:
    cls = import_model_class(name, class_path := get_class_path(name))
    # A subclass of a built-in model needs the same data, and has the same table to erase users from.
    builtin_specs = {f"nextpick.models{spec.class_path}": spec for spec in MODEL_SPECS.values()}
    base_specs = (builtin_specs.get(f"{base.__module__}:{base.__qualname__}") for base in cls.__mro__)
    inherited = next(filter(None, base_specs), ModelSpec(cls.family, class_path))
    spec = ModelSpec(
        cls.family,
        class_path,
        tuple(cls.required_data or inherited.required_data),
        tuple(cls.metadata_inputs or inherited.metadata_inputs),
        cls.user_table_name or inherited.user_embeddings,
    )
    if spec.is_sequential and spec.user_embeddings:
        raise UsageError(f"The model {name} has a per-user table, which among plug-ins only a HistoryModel can have.")
    return spec


def list_models(family: Family) -> list[str]:
    return [name for name, spec in MODEL_SPECS.items() if spec.family == family]


def reads_users(model_names: Iterable[str]) -> bool:
    """Return whether a release of these models distinguishes users. Plug-ins are ignored."""
    return any(MODEL_SPECS[name].reads_users for name in model_names if name in MODEL_SPECS)


def may_read_user_metadata(name: str) -> bool:
    """Return whether the model can read users' attributes or friends. Any plug-in may, as far as a worker can tell."""
    return name not in MODEL_SPECS or bool(MODEL_SPECS[name].metadata_inputs)

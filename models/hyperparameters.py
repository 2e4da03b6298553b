"""Typed hyperparameters: their allowed ranges, their search spaces, and the validation of a feed's `params`."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, inspect

from nextpick.errors import UsageError

Count = Annotated[int, Meta(ge=1, le=100_000_000)]
Dimension = Annotated[int, Meta(ge=1, le=4096)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
NonNegative = Annotated[float, Meta(ge=0, le=1e9)]
Fraction = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, lt=1)]
Decay = Annotated[float, Meta(gt=0, le=1)]
LearningRate = Annotated[float, Meta(gt=0, le=10)]


class Range(NamedTuple):
    """The values from `low` to `high`, inclusive. They are integers if the field's type is."""

    low: float
    high: float
    log: bool = False  # whether to sample on a logarithmic scale


class SearchSpace(dict[str, Range | list[Any]]):
    """The fields that `nextpick tune` varies, each with a `Range` or a list of choices."""


class ModelConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Immutable hyperparameters. Every field has a default."""

    search_space: ClassVar[SearchSpace] = SearchSpace()


def parse_params(defaults: ModelConfig, params: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Return `params` as values of the fields of `defaults`, or raise a `UsageError` that locates them by `path`.

    A table for a nested config overrides only the fields that it names.
    """
    field_types = {field.name: field.type for field in msgspec.structs.fields(defaults)}
    check_param_names(params, field_types, path)
    overrides = {}
    for name, value in params.items():
        default = getattr(defaults, name)
        if isinstance(default, ModelConfig) and isinstance(value, Mapping):
            overrides[name] = msgspec.structs.replace(default, **parse_params(default, value, f"{path}.{name}"))
            continue
        try:
            overrides[name] = msgspec.convert(value, field_types[name])
        except msgspec.ValidationError as error:
            expected = _describe_type(inspect.type_info(field_types[name])) or f"another value ({error})"
            raise UsageError(f"{path}.{name} is {value!r}; expected {expected}.") from None
    try:
        msgspec.structs.replace(defaults, **overrides)  # This runs the config's `__post_init__`.
    except ValueError as error:
        raise UsageError(f"{path} is invalid: {error}") from None
    return overrides


def check_param_names(names: Collection[str], field_names: Collection[str], path: str) -> None:
    for name in names:
        if name not in field_names:
            matches = get_close_matches(name, field_names, 1, cutoff=0.3)
            suggestion = f" Is it {matches[0]!r}?" if matches else ""
            raise UsageError(
                f"{path} has the unknown field {name!r}.{suggestion} The fields are: {', '.join(field_names)}."
            )


def check_search_space(config: ModelConfig, model_name: str) -> None:
    """Raise `UsageError` unless each entry of the config's search space is a range or choices that its field allows."""
    path = f"The search_space of {model_name}"
    for name, space in config.search_space.items():
        if not (space.low <= space.high if isinstance(space, Range) else isinstance(space, list) and space):
            raise UsageError(f"{path} has {name} = {space!r}; expected Range(low, high) or a list of choices.")
        check_param_names([name], config.__struct_fields__, path)
        for value in (space.low, space.high) if isinstance(space, Range) else space:
            parse_params(config, {name: value}, f"{model_name}.search_space")


def _describe_type(info: inspect.Type) -> str | None:
    match info:
        case inspect.IntType() | inspect.FloatType():
            limits = {">=": info.ge, ">": info.gt, "<=": info.le, "<": info.lt}
            bounds = " and ".join(f"{operator} {limit:.10g}" for operator, limit in limits.items() if limit is not None)
            return f"{'an integer' if isinstance(info, inspect.IntType) else 'a number'} {bounds}".rstrip()
        case inspect.BoolType():
            return "true or false"
        case inspect.LiteralType():
            return f"one of {', '.join(map(repr, info.values))}"
        case inspect.StructType():
            return f"a table of any of: {', '.join(field.name for field in info.fields)}"
    return None

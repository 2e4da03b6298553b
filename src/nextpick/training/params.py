"""Applies a feed's `params` to the configs of its models."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from nextpick.config.feeds import Feed
from nextpick.config.model_specs import get_model_spec
from nextpick.errors import UsageError
from nextpick.models.hyperparameters import ModelConfig, check_param_names, parse_params
from nextpick.models.sequential.network import NetworkConfig, SequenceNetwork
from nextpick.models.sequential.trainer import SequenceTrainer, SequenceTrainerConfig


class ComponentParams(NamedTuple):
    model_overrides: dict[str, dict[str, Any]]  # by model name, the fields to replace in its own config
    # The recurrent models of a component share these.
    network: NetworkConfig
    trainer: SequenceTrainerConfig


def list_default_configs(model_name: str) -> list[ModelConfig]:
    """Return the configs whose fields the model's params can set. A name belongs to the first config that has it."""
    spec = get_model_spec(model_name)
    return [spec.load_class().config, *([SequenceNetwork.config, SequenceTrainer.config] if spec.is_recurrent else [])]


def parse_component_params(feed: Feed, model_names: Sequence[str]) -> ComponentParams:
    """Validate the params of `model_names`, which are one component of `feed`."""
    model_overrides: dict[str, dict[str, Any]] = {}
    shared_overrides: list[dict[str, Any]] = [{}, {}]
    for model_name in model_names:
        model_overrides[model_name], *others = _parse_model_params(model_name, feed.params.get(model_name, {}))
        for shared, overrides in zip(shared_overrides, others, strict=False):
            for field, value in overrides.items():
                if shared.setdefault(field, value) != value:
                    raise UsageError(
                        f"params has two values of {field}, {shared[field]!r} and {value!r}, but "
                        f"{' and '.join(model_names)} train jointly and share that field. Set it for one of them."
                    )
    network, trainer = shared_overrides
    return ComponentParams(
        model_overrides, replace(SequenceNetwork.config, **network), replace(SequenceTrainer.config, **trainer)
    )


def validate_feeds(feeds: Mapping[str, Feed]) -> None:
    """Raise `UsageError` for a plug-in that cannot be imported or for invalid params, before any training starts."""
    for name, feed in feeds.items():
        try:
            for model_names in feed.get_components():
                if feed.select_params(model_names):  # Otherwise the models' modules need not be imported yet.
                    parse_component_params(feed, model_names)
        except UsageError as error:
            raise UsageError(f"Feed {name}: {error}") from None


def serialize_params(params: Mapping[str, Mapping[str, Any]]) -> str:
    """Return text that is equal for equal `params`, whatever their order, and empty if they set nothing."""
    return msgspec.json.encode(params, order="sorted").decode() if params else ""


def _parse_model_params(model_name: str, params: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the overrides of each of `list_default_configs`."""
    configs, path, remaining = list_default_configs(model_name), f"params.{model_name}", dict(params)
    check_param_names(params, dict.fromkeys(field for config in configs for field in config.__struct_fields__), path)
    return [
        parse_params(
            config, {name: remaining.pop(name) for name in config.__struct_fields__ if name in remaining}, path
        )
        for config in configs
    ]
